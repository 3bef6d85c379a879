"""Writes through an index that may name a place more than once. The last of them wins.

torch's kernels race for such a place. So each entry is given the value of the last one for its place, and
torch's kernel still does the writing, for any dtype.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.operand import broadcasts_to
from torch_reduce_ops._core.torch_private.compiler import is_compiling_here, known

from ..dispatcher import Function
from .cover import is_ours_to_take, redux, steers, without_repeats
from .subscripts import INDEX_DTYPES, Subscripts, are_masks


def _last_writes(index: Tensor, dim: int, size: int) -> Tensor | None:
    """For each entry, the position of the last one with its place. None if no place is named twice."""
    count = index.shape[dim]
    if known(count <= 1) or index.dtype not in INDEX_DTYPES or not is_ours_to_take(index):
        return None
    last: Tensor = redux._last_writes.default(index, dim, size)
    # No position is before its own entry's. Only on the CPU can their sum be read without waiting.
    if index.is_cpu and not is_compiling_here() and int(last.sum()) * 2 == last.numel() * (count - 1):
        return None
    return last


def _last_values(values: Tensor, dim: int, index: Tensor, size: int) -> Tensor:
    """For a flat index along one dim of the values."""
    last = _last_writes(index, 0, size)
    return values if last is None else values.index_select(dim, last)


def _are_writable(target: Tensor, values: Tensor) -> bool:
    """Whether the call may have an order, and may not be one that torch refuses for its tensors' kinds."""
    is_plain = target.layout == values.layout == torch.strided and not (
        target.is_nested or target.is_quantized
    )
    return is_plain and target.device == values.device and not known(values.numel() <= 1)


@steers("index_copy", takes_integers=True)
def _index_copy(
    torchs: Function, target: Tensor, dim: int, index: Tensor, values: Tensor, **out: Tensor
) -> Any:
    rank = target.dim()
    fits = index.dim() == 1 and values.dim() == rank and -rank <= dim < rank and index.device == values.device
    if fits and values.shape[dim] == index.shape[0] and _are_writable(target, values):
        values = _last_values(values, dim, index, target.shape[dim])
    return torchs(target, dim, index, values, **out)


@steers("scatter.src", takes_integers=True)
def _scatter(torchs: Function, target: Tensor, dim: int, index: Tensor, values: Tensor, **out: Tensor) -> Any:
    rank = target.dim()
    is_in_order = target.is_cpu and not is_compiling_here()  # torch's CPU kernel gives a line to one thread.
    fits = index.dim() == values.dim() == rank and -rank <= dim < rank and index.device == values.device
    fits = fits and all(size <= most for size, most in zip(index.shape, values.shape, strict=True))
    if not is_in_order and fits and _are_writable(target, values):
        last = _last_writes(without_repeats(index, keep=dim % rank), dim, target.shape[dim])
        values = values if last is None else values.gather(dim, last.expand(index.shape))
    return torchs(target, dim, index, values, **out)


def index_put_last(
    torchs: Function,
    target: Tensor,
    indices: Sequence[Any],
    values: Tensor,
    accumulate: bool = False,
    *rest: Any,
) -> Any:
    found = (
        None
        if accumulate or are_masks(indices) or not _are_writable(target, values)
        else Subscripts.of(target, indices)
    )
    if found and not known(math.prod(found.shape) <= 1) and broadcasts_to(values.shape, found.values_shape):
        size = math.prod([target.shape[dim] for dim in found.by_dim])
        flat = found.flat_values(values)
        if not (known(flat.stride(found.dim) == 0) or known(size == 0)):
            last = _last_values(flat, found.dim, found.flat_index(), size)
            values = last if len(found.shape) == 1 else last.unflatten(found.dim, found.shape)
    return torchs(target, indices, values, accumulate, *rest)


def put_last(
    torchs: Function, target: Tensor, index: Tensor, values: Tensor, accumulate: bool = False
) -> Any:
    if (
        not accumulate
        and _are_writable(target, values)
        and index.numel() == values.numel()
        and index.device == values.device
    ):
        values = _last_values(values.flatten(), 0, index.flatten(), target.numel())
    return torchs(target, index, values, accumulate)
