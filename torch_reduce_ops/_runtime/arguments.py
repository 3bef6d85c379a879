"""Checks the Python functions' arguments, and brings torch's other spellings to the schemas' own."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.complex128}


def _refusal(op: str, name: str, taken: str, value: Any) -> TypeError:
    got = f"a {value.dtype} tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
    return TypeError(f"redux::{op}: {name} must be {taken}, but got {got[:80]}")


def _is_traced(value: Any) -> bool:
    """torch.fx passes stand-ins for tensors and numbers."""
    return isinstance(value, torch.fx.Proxy)


def as_tensor(op: str, name: str, value: Any) -> Any:
    if isinstance(value, Tensor) or hasattr(type(value), "__torch_function__"):
        return value
    raise _refusal(op, name, "a tensor", value)


def as_optional_tensor(op: str, name: str, value: Any) -> Any:
    return None if value is None else as_tensor(op, name, value)


def _is_index(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_floating_point() and not value.is_complex()
    return hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0


def as_int(op: str, name: str, value: Any, taken: str = "an int") -> Any:
    if isinstance(value, (int, torch.SymInt)) or _is_traced(value):
        return value
    if _is_index(value):
        return operator.index(value)
    raise _refusal(op, name, taken, value)


def as_ints(op: str, name: str, value: Any, taken: str = "an int or a sequence of ints") -> Any:
    """A list, since a schema's `int[1]` takes a bare int but not a symbolic one."""
    if _is_traced(value):
        return value
    several = isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) == 1
    return [as_int(op, name, each, taken) for each in (value if several else [value])]


def as_dim(op: str, dim: Any, taken: str = "an int or None") -> Any:
    return None if dim is None else as_int(op, "dim", dim, taken)


def as_dims(op: str, dim: Any) -> Any:
    if isinstance(dim, int):
        return [dim]
    return None if dim is None else as_ints(op, "dim", dim, "an int, a sequence of ints or None")


def as_flag(op: str, name: str, value: Any) -> Any:
    if isinstance(value, bool) or _is_traced(value):
        return value
    if value is None or isinstance(value, (numbers.Real, torch.SymBool)) or getattr(value, "ndim", 1) == 0:
        return bool(value)
    raise _refusal(op, name, "a bool", value)


def as_number(op: str, name: str, value: Any, taken: str = "a number") -> Any:
    if isinstance(value, (float, torch.SymFloat)) or _is_traced(value):
        return value
    if isinstance(value, (numbers.Real, torch.SymInt)) or getattr(value, "ndim", 1) == 0:
        return float(value)
    raise _refusal(op, name, taken, value)


def as_dtype(op: str, dtype: Any) -> Any:
    if dtype is None or isinstance(dtype, torch.dtype) or _is_traced(dtype):
        return dtype
    if isinstance(dtype, type) and dtype in _PYTHON_DTYPES:
        return _PYTHON_DTYPES[dtype]
    raise _refusal(op, "dtype", "a torch.dtype or None", dtype)
