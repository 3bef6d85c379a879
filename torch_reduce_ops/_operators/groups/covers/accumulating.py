"""The covers of torch's accumulating scatters, such as `index_add`.

A *cover* replaces the kernel of one of torch's operators while `invariant` is on (`_runtime/covers.py`). If
it returns NotImplemented, torch's own kernel runs. A *wrapper* instead adjusts the arguments of torch's
kernel, which it receives as `original_kernel`. A *fast path* handles the usual calls in C++.

The *target* is the tensor that is written to. The values for one of its elements are reduced as `redux.sum`
or `redux.prod` would reduce them, in the order of the index. The element's old value is then combined with
their total, and the result is rounded once.

An in-place form has a cover of its own, so that it does not copy its whole target. Both forms are computed
by one function, whose first parameter is `in_place`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS, INDEX_DTYPES
from torch_reduce_ops._core.torch_private.compiler import is_compiling_here
from torch_reduce_ops._core.torch_private.eager import share_storage
from torch_reduce_ops._runtime.cover_utils import needs_gradient
from torch_reduce_ops._runtime.covers import (
    AUTOGRAD_KEYS,
    TRACED_ONLY,
    FastPath,
    Function,
    Level,
    add_covers,
    covers,
    wraps_kernel,
)

from .overwriting import index_put_in_order, put_in_order
from .subscripts import Subscripts, are_masks, count_indexed_dims

aten, redux = torch.ops.aten, torch.ops.redux

# Maps torch's names to ours, for the reductions whose bits depend on the order of the values.
_ORDERED_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean", "prod": "prod", "multiply": "prod"}


def _scatter(
    in_place: bool,
    target: Tensor,
    index: Tensor,
    values: Tensor,
    dim: int,
    like: str,
    op: str = "sum",
    include_self: bool = True,
    scale: float = 1.0,
) -> Any:
    """Reduces the values into the target, or into a copy of it, and returns that tensor.

    `like` names the operator of torch whose rules the index follows: "index_add", "scatter" or "index_put".
    `include_self` says whether an element's old value counts, and `scale` multiplies each value first.
    """
    if not in_place:
        if is_compiling_here():
            return redux._scatter.default(target, index, values, dim, like, op, include_self, scale)
        target = target.clone(memory_format=torch.contiguous_format)
    # The operator requires that the target shares no memory with its other tensors.
    values = values.clone() if share_storage(values, target) else values
    index = index.clone() if share_storage(index, target) else index
    redux._scatter_.default(target, index, values, dim, like, op, include_self, scale)
    return target


def _has_our_dtypes(target: Tensor, index: Tensor, values: Tensor) -> bool:
    """Whether the call has floats of one dtype, and a valid index dtype. Other calls are left to torch."""
    return target.dtype == values.dtype and target.dtype in FLOATS and index.dtype in INDEX_DTYPES


def _index_add(
    in_place: bool, target: Tensor, dim: int, index: Tensor, values: Tensor, *, alpha: Any = 1
) -> Any:
    if not _has_our_dtypes(target, index, values) or isinstance(alpha, complex):
        return NotImplemented
    return _scatter(in_place, target, index, values, dim, "index_add", scale=float(alpha))


def _index_reduce(
    in_place: bool, target: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, **options: Any
) -> Any:
    if reduce not in ("prod", "mean") or not _has_our_dtypes(target, index, values):
        return NotImplemented
    return _scatter(in_place, target, index, values, dim, "index_add", reduce, **options)


def _scatter_reduce(
    in_place: bool, target: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, **options: Any
) -> Any:
    if reduce not in _ORDERED_REDUCTIONS or not _has_our_dtypes(target, index, values) or not index.numel():
        return NotImplemented
    return _scatter(in_place, target, index, values, dim, "scatter", _ORDERED_REDUCTIONS[reduce], **options)


def _with_positive_zeros(
    original_kernel: Function,
    target: Tensor,
    dim: int,
    index: Tensor,
    values: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Turns -0.0 into +0.0 before torch's kernel takes a maximum or a minimum on a GPU.

    The two zeros compare equal, so the kernel's atomics would keep whichever happened to come first.
    """
    if values.is_cuda and values.dtype in FLOATS:
        values = values + 0.0
    return original_kernel(target, dim, index, values, *args, **kwargs)


@wraps_kernel("scatter_reduce.two index_reduce", Level(AUTOGRAD_KEYS, writing_keys=AUTOGRAD_KEYS))
def _float16_mean_in_float32(
    original_kernel: Function,
    target: Tensor,
    dim: int,
    index: Tensor,
    values: Tensor,
    reduce: str,
    **kwargs: Any,
) -> Any:
    """Computes a float16 mean in float32 if it needs a gradient.

    torch's backward formula counts each element's values in their own dtype, and float16 could overflow.
    """
    is_float16_mean = reduce == "mean" and target.dtype == values.dtype == torch.float16
    if not is_float16_mean or not needs_gradient(target, values) or "out" in kwargs:
        return original_kernel(target, dim, index, values, reduce, **kwargs)
    wide_target = target.float()
    result = original_kernel(wide_target, dim, index, values.float(), reduce, **kwargs)
    is_in_place = result is wide_target
    return target.copy_(result) if is_in_place else result.half()


def _add_at_flat_index(
    in_place: bool, target: Tensor, flat_target: Tensor, index: Tensor, values: Tensor, dim: int
) -> Any:
    """Adds into `flat_target`, a view or a copy of `target` with some dims merged, and undoes the merging."""
    result = _scatter(in_place, flat_target, index, values, dim, "index_put").view(target.shape)
    return target.copy_(result) if in_place and not share_storage(flat_target, target) else result


def _add_at_masks(in_place: bool, target: Tensor, masks: Sequence[Any], values: Tensor) -> Any:
    """Reads the masked elements, adds the values, and writes them back. A mask names no element twice."""
    old = aten.index.Tensor(target, masks)
    put = aten.index_put_ if in_place else aten.index_put
    # Unlike `old + values`, this keeps a -0.0 in the target where a zero is added.
    return put.default(target, masks, old - (0 - values.expand(old.shape)))


def _add_at_subscripts(in_place: bool, subscripts: Subscripts, values: Tensor) -> Any:
    """Moves the indexed dims of the target together, and adds along them as if they were one dim."""
    target, dims, first = subscripts.target, list(subscripts.index_by_dim), subscripts.values_dim
    index, values = subscripts.flat_index(), subscripts.flat_values(values)
    if len(dims) == 1:
        return _scatter(in_place, target, index, values, first, "index_put")
    # The flat index wraps an index that is out of range. To get torch's error for such an index, apply the
    # original indices to a stand-in that has the same sizes but only one element.
    stand_in = target.new_empty(()).expand(subscripts.indexed_sizes)
    aten.index.Tensor(stand_in, list(subscripts.index_by_dim.values()))
    neighbours = list(range(first, first + len(dims)))
    moved = target.movedim(dims, neighbours)
    result = _add_at_flat_index(in_place, moved, moved.flatten(first, neighbours[-1]), index, values, first)
    return target if in_place else result.movedim(neighbours, dims)


def _index_put(
    in_place: bool,
    target: Tensor,
    indices: Sequence[Any],
    values: Tensor,
    accumulate: bool = False,
    _unsafe: bool = False,
) -> Any:
    """Computes `index_put` with `accumulate=True`. A complex tensor is taken as pairs of real numbers."""
    if not accumulate or values.dtype != target.dtype or not target.numel():
        return NotImplemented
    if target.is_complex() and count_indexed_dims(indices) <= target.dim():
        pairs = _index_put(in_place, torch.view_as_real(target), indices, torch.view_as_real(values), True)
        if pairs is NotImplemented:
            return NotImplemented
        return target if in_place else torch.view_as_complex(pairs.contiguous())
    if target.dtype not in FLOATS:
        return NotImplemented
    if values.device != target.device and values.dim() == 0:
        values = values.to(target.device)
    if are_masks(indices):
        return _add_at_masks(in_place, target, indices, values)
    subscripts = Subscripts.of(target, indices)
    return _add_at_subscripts(in_place, subscripts, values) if subscripts else NotImplemented


def _put(in_place: bool, target: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Any:
    """Computes `put` with `accumulate=True`, whose index counts through the flattened target."""
    is_valid = values.dtype == target.dtype and index.dtype == torch.int64 and index.numel() == values.numel()
    if not accumulate or not is_valid:
        return NotImplemented
    if target.is_complex():
        real = _put(in_place, target.real, index, values.real, accumulate=True)
        imag = _put(in_place, target.imag, index, values.imag, accumulate=True)
        return target if in_place else torch.view_as_complex(torch.stack((real, imag), -1).contiguous())
    if target.dtype not in FLOATS:
        return NotImplemented
    result = _add_at_flat_index(in_place, target, target.flatten(), index.flatten(), values.flatten(), dim=0)
    return target if in_place else result


def _cover_both_forms(name: str, compute: Function, has_fast_paths: bool = False, **fields: Any) -> None:
    """Covers a functional overload, such as "scatter.reduce", and its in-place form, "scatter_.reduce"."""
    packet, dot, overload = name.partition(".")
    for in_place, form in ((False, name), (True, f"{packet}_{dot}{overload}")):
        fast_path = FastPath(form) if has_fast_paths else None
        add_covers(form, compute=partial(compute, in_place), fast_path=fast_path, **fields)


_cover_both_forms("index_add", _index_add, has_fast_paths=True)
_cover_both_forms("index_reduce", _index_reduce, wrapper=_with_positive_zeros)
_cover_both_forms("scatter_add", partial(_scatter_reduce, reduce="sum"), has_fast_paths=True)
_cover_both_forms("scatter.reduce", _scatter_reduce)
_cover_both_forms("scatter_reduce.two", _scatter_reduce, wrapper=_with_positive_zeros)

# In eager code, `put` and `index_put` copy the target and call the in-place forms. So their own covers are
# needed only while a compiler traces them (TRACED_ONLY). The bool that `partial` binds is `in_place`.
_cover_any_dtype = partial(add_covers, with_integers=True, with_complex=True)
_cover_any_dtype("put", TRACED_ONLY, compute=partial(_put, False), wrapper=put_in_order)
_cover_any_dtype("put_", compute=partial(_put, True), wrapper=put_in_order)
_cover_index_put = partial(_cover_any_dtype, wrapper=index_put_in_order)
_cover_index_put("index_put _unsafe_index_put", TRACED_ONLY, compute=partial(_index_put, False))
_cover_index_put("_index_put_impl_", compute=partial(_index_put, True), fast_path=FastPath("index_put"))


@covers("embedding_dense_backward")
def _embedding_backward(
    grad: Tensor, index: Tensor, table_size: int, padding_index: int, by_frequency: bool
) -> Any:
    """Returns the gradient of an embedding's table: for each row, the sum or the mean over its uses."""
    rows, op = grad.reshape(index.numel(), grad.shape[-1]), "mean" if by_frequency else "sum"
    if is_compiling_here():  # The functional form copies its target, so one expanded zero will do.
        zeros = rows.new_zeros(()).expand(table_size, rows.shape[1])
        result = _scatter(False, zeros, index.flatten(), rows, 0, "index_add", op, include_self=False)
        return result if padding_index < 0 else result.select_scatter(zeros[0], 0, padding_index)
    result = rows.new_zeros(table_size, rows.shape[1])
    _scatter(True, result, index.flatten(), rows, 0, "index_add", op, include_self=False)
    if padding_index >= 0:
        result[padding_index] = 0
    return result
