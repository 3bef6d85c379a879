"""Makes the last write win, where an index names one element of the target more than once.

The *target* is the tensor that is written to, and an *entry* is one element of the index. torch's kernels
race when several entries name the same element. So while `invariant` is on, these functions wrap those
kernels (`_runtime/covers.py`), and give each entry the value of the last entry that names the same element.
With the index [3, 1, 3], the values [a, b, c] become [c, b, c]. torch's kernel then does the writing, for any
dtype, and the race is between equal values. An invalid call is passed on unchanged, for torch to refuse.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import INDEX_DTYPES
from torch_reduce_ops._core.operand import broadcasts_to
from torch_reduce_ops._core.torch_private.compiler import is_compiling_here, known
from torch_reduce_ops._runtime.cover_utils import is_supported, unexpanded
from torch_reduce_ops._runtime.covers import FastPath, Function, wraps_kernel

from .subscripts import Subscripts, are_masks

_INDEX_COPY, _SCATTER = FastPath("index_copy"), FastPath("scatter")


def _last_writes(index: Tensor, dim: int, target_size: int) -> Tensor | None:
    """Returns, for each entry, the position along `dim` of the last entry that names the same element.

    It returns None if the values can stay as they are: no entry repeats, or we do not support the index.
    """
    count = index.shape[dim]
    if known(count <= 1) or index.dtype not in INDEX_DTYPES or not is_supported(index):
        return None
    positions: Tensor = torch.ops.redux._last_writes.default(index, dim, target_size)
    # If nothing repeats, the positions along `dim` are 0, 1, ..., count - 1, whose mean is (count - 1) / 2.
    # A repeat can only raise a position, so comparing the sum detects it.
    can_read_without_waiting = index.is_cpu and not is_compiling_here()
    if can_read_without_waiting and int(positions.sum()) * 2 == positions.numel() * (count - 1):
        return None
    return positions


def _winning_values(values: Tensor, dim: int, index: Tensor, target_size: int) -> Tensor:
    """Returns the values that are written last, for a 1-D index that runs along `dim` of the values."""
    positions = _last_writes(index, 0, target_size)
    return values if positions is None else values.index_select(dim, positions)


def _may_race(target: Tensor, values: Tensor) -> bool:
    """Whether there are several values, in tensors of a sort that torch's kernel takes."""
    are_strided = target.layout == values.layout == torch.strided
    is_plain = are_strided and not target.is_nested and not target.is_quantized
    return is_plain and target.device == values.device and not known(values.numel() <= 1)


@wraps_kernel("index_copy", with_integers=True, fast_path=_INDEX_COPY, writing_fast_path=_INDEX_COPY)
def _index_copy(
    original_kernel: Function, target: Tensor, dim: int, index: Tensor, values: Tensor, **out: Tensor
) -> Any:
    rank = target.dim()
    is_valid = (
        index.dim() == 1 and values.dim() == rank and -rank <= dim < rank and index.device == values.device
    )
    if is_valid and values.shape[dim] == index.shape[0] and _may_race(target, values):
        values = _winning_values(values, dim, index, target.shape[dim])
    return original_kernel(target, dim, index, values, **out)


@wraps_kernel("scatter.src", with_integers=True, fast_path=_SCATTER, writing_fast_path=_SCATTER)
def _scatter(
    original_kernel: Function, target: Tensor, dim: int, index: Tensor, values: Tensor, **out: Tensor
) -> Any:
    rank = target.dim()
    # torch's CPU kernel does not race, since one thread writes all the entries along `dim`, in order.
    is_in_order = target.is_cpu and not is_compiling_here()
    is_valid = (
        index.dim() == values.dim() == rank
        and -rank <= dim < rank
        and index.device == values.device
        and all(size <= limit for size, limit in zip(index.shape, values.shape, strict=True))
    )
    if not is_in_order and is_valid and _may_race(target, values):
        positions = _last_writes(unexpanded(index, keep_dim=dim % rank), dim, target.shape[dim])
        values = values if positions is None else values.gather(dim, positions.expand(index.shape))
    return original_kernel(target, dim, index, values, **out)


def _winning_subscripted_values(target: Tensor, indices: Sequence[Any], values: Tensor) -> Tensor:
    """Returns the values that `target[indices] = values` writes last."""
    subscripts = Subscripts.of(target, indices)
    if not subscripts or known(math.prod(subscripts.shape) <= 1):
        return values
    if not broadcasts_to(values.shape, subscripts.values_shape):
        return values
    dim, target_size = subscripts.values_dim, math.prod(subscripts.indexed_sizes)
    flat_values = subscripts.flat_values(values)
    # With a stride of 0, every entry already writes the same value.
    if known(flat_values.stride(dim) == 0) or known(target_size == 0):
        return values
    winners = _winning_values(flat_values, dim, subscripts.flat_index(), target_size)
    return winners if len(subscripts.shape) == 1 else winners.unflatten(dim, subscripts.shape)


def index_put_in_order(
    original_kernel: Function,
    target: Tensor,
    indices: Sequence[Any],
    values: Tensor,
    accumulate: bool = False,
    *unsafe: bool,
) -> Any:
    """Makes the last write win in `index_put`. accumulating.py registers it, with the accumulating case."""
    if not accumulate and not are_masks(indices) and _may_race(target, values):
        values = _winning_subscripted_values(target, indices, values)
    return original_kernel(target, indices, values, accumulate, *unsafe)


def put_in_order(
    original_kernel: Function, target: Tensor, index: Tensor, values: Tensor, accumulate: bool = False
) -> Any:
    """Makes the last write win in `put`. accumulating.py registers it, with the accumulating case."""
    may_race = not accumulate and _may_race(target, values)
    if may_race and index.numel() == values.numel() and index.device == values.device:
        values = _winning_values(values.flatten(), 0, index.flatten(), target.numel())
    return original_kernel(target, index, values, accumulate)
