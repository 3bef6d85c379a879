"""torch's prefix sums, sums of powers and extremes, from ours. `switch/sums.py` has the plain sums."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS, converted, widened

from .cover import Level, covers, redux


@covers("cumsum", takes_complex=True)
def _cumsum(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    if not (dtype or input.dtype).is_complex:
        return NotImplemented if input.is_complex() else redux.cumsum.default(input, dim, dtype=dtype)
    input = input.to(dtype or input.dtype)
    return torch.complex(redux.cumsum.default(input.real, dim), redux.cumsum.default(input.imag, dim))


@covers("linalg__powsum")
def _powsum(input: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if input.dtype not in FLOATS or dtype not in (None, *FLOATS):
        return NotImplemented
    if ord == 2:
        return redux._sum_of_squares.default(input, dim, keepdim, dtype=dtype)
    dtype = dtype or input.dtype
    return converted(redux.sum.default(input.to(widened(dtype)).abs().pow(ord), dim, keepdim), dtype)


@covers("_foreach_powsum.Scalar")
def _foreach_powsum(inputs: Sequence[Tensor], ord: Any = 2, dtype: Any = None) -> Any:
    return [torch.ops.aten.linalg__powsum(each, ord, dtype=dtype) for each in inputs]


def _extreme(name: str, input: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    """Of +0.0 and -0.0, which one torch keeps depends on its order. We take +0.0 to be the greater."""
    return getattr(redux, name).default(input, dim, keepdim) if input.dtype in FLOATS else NotImplemented


covers("amax max", Level.EAGER, namesake="redux::amax")(partial(_extreme, "amax"))
covers("amin min", Level.EAGER, namesake="redux::amin")(partial(_extreme, "amin"))


@covers("aminmax", Level.EAGER)
def _aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    if input.dtype not in FLOATS:
        return NotImplemented
    return tuple(_extreme(name, input, [] if dim is None else [dim], keepdim) for name in ("amin", "amax"))
