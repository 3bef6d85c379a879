"""Checks the arguments of the public functions, and converts them to the types that the schemas take.

torch accepts many spellings of one value: a NumPy integer or a 0-d tensor for an int, `float` for
`torch.float64`, and so on. Each `as_...` function takes the same spellings, and otherwise raises a TypeError
that names the operator `op` and the parameter.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.complex128}


def _type_error(op: str, name: str, expected: str, value: Any) -> TypeError:
    got = f"a {value.dtype} tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
    return TypeError(f"redux::{op}: {name} must be {expected}, but got {got[:80]}")


def _is_traced(value: Any) -> bool:
    """Whether it is one of the stand-ins that torch.fx passes for tensors and numbers."""
    return isinstance(value, torch.fx.Proxy)


def as_tensor(op: str, name: str, value: Any) -> Any:
    if isinstance(value, Tensor) or hasattr(type(value), "__torch_function__"):
        return value
    raise _type_error(op, name, "a tensor", value)


def as_optional_tensor(op: str, name: str, value: Any) -> Any:
    return None if value is None else as_tensor(op, name, value)


def _is_index(value: Any) -> bool:
    """Whether it is a single integer in some other type than `int`."""
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_floating_point() and not value.is_complex()
    return hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0


def as_int(op: str, name: str, value: Any, expected: str = "an int") -> Any:
    if isinstance(value, (int, torch.SymInt)) or _is_traced(value):
        return value
    if _is_index(value):
        return operator.index(value)
    raise _type_error(op, name, expected, value)


def as_ints(op: str, name: str, value: Any, expected: str = "an int or a sequence of ints") -> Any:
    """Returns a list even for one int, since a schema's `int[1]` takes a bare int but no symbolic one."""
    if _is_traced(value):
        return value
    is_sequence = (
        isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) == 1
    )
    return [as_int(op, name, item, expected) for item in (value if is_sequence else [value])]


def as_dim(op: str, dim: Any, expected: str = "an int or None") -> Any:
    return None if dim is None else as_int(op, "dim", dim, expected)


def as_dims(op: str, dim: Any) -> Any:
    if isinstance(dim, int):
        return [dim]
    return None if dim is None else as_ints(op, "dim", dim, "an int, a sequence of ints or None")


def as_flag(op: str, name: str, value: Any) -> Any:
    if isinstance(value, bool) or _is_traced(value):
        return value
    if value is None or isinstance(value, (numbers.Real, torch.SymBool)) or getattr(value, "ndim", 1) == 0:
        return bool(value)
    raise _type_error(op, name, "a bool", value)


def as_number(op: str, name: str, value: Any, expected: str = "a number") -> Any:
    if isinstance(value, (float, torch.SymFloat)) or _is_traced(value):
        return value
    if isinstance(value, (numbers.Real, torch.SymInt)) or getattr(value, "ndim", 1) == 0:
        return float(value)
    raise _type_error(op, name, expected, value)


def as_dtype(op: str, dtype: Any) -> Any:
    if dtype is None or isinstance(dtype, torch.dtype) or _is_traced(dtype):
        return dtype
    if isinstance(dtype, type) and dtype in _PYTHON_DTYPES:
        return _PYTHON_DTYPES[dtype]
    raise _type_error(op, "dtype", "a torch.dtype or None", dtype)
