"""Covers `cumprod`, so that a GPU multiplies from left to right, as torch's CPU kernel does.

torch has three GPU kernels for it. Two multiply in a tree whose shape depends on the batch. The third walks
along the dim, and is the one that torch takes if that dim is not the last and there are several lines.

A *cover* stands in for one of torch's operators under `invariant` (`_runtime/covers.py`). If it returns
NotImplemented, torch's own kernel takes the call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.covers import EAGER_ONLY, covers

from .opaque import keep_eager_kernels


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float64)


def from_left_to_right(input: Tensor, dim: int) -> Any:
    """Multiplies in float64, as the CPU does for float32."""
    lines = (
        input.to(_wide(input.dtype))
        .unsqueeze(-1)
        .expand(*input.shape, 1 if input.numel() > input.shape[dim] else 2)
    )
    products = lines.cumprod(dim % input.dim())[..., 0]
    return products.to(input.dtype, memory_format=torch.contiguous_format, copy=True)


@covers("cumprod", EAGER_ONLY, dtype_from_out=True, with_complex=True)
def _cumprod(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    dtype = dtype or input.dtype
    is_exact = not (dtype.is_floating_point or dtype.is_complex)
    if input.is_cpu or is_exact or not input.numel() or not -input.dim() <= dim < input.dim():
        return NotImplemented
    walks_along = dim % input.dim() < input.dim() - 1 and input.numel() > input.shape[dim]
    return (
        NotImplemented if walks_along and dtype == _wide(dtype) else from_left_to_right(input.to(dtype), dim)
    )


keep_eager_kernels("cumprod", lambda args, kwargs: True)
