"""The typed Python functions of the reductions over groups."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_dtype, as_int, as_number, as_tensor
from torch_reduce_ops._runtime.functions import public

from . import rules  # noqa: F401  (it defines the operators)
from .scatter import rules as scatter_rules  # noqa: F401  (so does this)


def _call(name: str, op: str, input: Tensor, *groups: Any, dim: int, dtype: Any, ord: Any) -> Tensor:
    if not isinstance(op, str):
        raise TypeError(
            f"redux::{name}: op must be a reduction's name, such as 'sum', but got a {type(op).__name__}"
        )
    options = {"dtype": as_dtype(name, dtype), "ord": None if ord is None else as_number(name, "ord", ord)}
    overload = getattr(torch.ops.redux, name).default
    return overload(op, as_tensor(name, "input", input), *groups, as_int(name, "dim", dim), **options)  # type: ignore[no-any-return]


@public
def segment_reduce(
    op: str,
    input: Tensor,
    offsets: Tensor,
    dim: int = 0,
    *,
    dtype: torch.dtype | None = None,
    ord: float | None = None,
) -> Tensor:
    """Group `g` has the bits of the reduction `op` over `input[offsets[g]:offsets[g + 1]]`, along `dim`."""
    name = "segment_reduce"
    return _call(name, op, input, as_tensor(name, "offsets", offsets), dim=dim, dtype=dtype, ord=ord)


@public
def group_reduce(
    op: str,
    input: Tensor,
    index: Tensor,
    size: int,
    dim: int = 0,
    *,
    dtype: torch.dtype | None = None,
    ord: float | None = None,
) -> Tensor:
    """Group `g` of `size` has the bits of the reduction `op` over `input[index == g]`, along `dim`."""
    name = "group_reduce"
    groups = as_tensor(name, "index", index), as_int(name, "size", size)
    return _call(name, op, input, *groups, dim=dim, dtype=dtype, ord=ord)
