"""torch's accumulating scatters, from `group_reduce`.

The values for one place are reduced in the order in which they are given. What the place held is combined
with their total, and the result is rounded once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.torch_private.compiler import known

from .cover import covers, redux

_ORDERED = {"sum": "sum", "add": "sum", "mean": "mean", "prod": "prod", "multiply": "prod"}
_INDICES = torch.int32, torch.int64


def _combined(
    held: Tensor, dim: int, index: Tensor, values: Tensor, op: str = "sum", keeps: bool = True
) -> Tensor:
    size = held.shape[dim]
    total: Tensor = redux.group_reduce.default(
        "prod" if op == "prod" else "sum", values, index, size, dim, dtype=widened(held.dtype)
    )
    if keeps:  # Unlike adding 0, subtracting it keeps a -0 that no value reaches.
        total = held * total if op == "prod" else held - (0 - total)
    if op == "mean" or not keeps:
        counts = index.new_zeros(size).index_add(0, index, torch.ones_like(index))
        counts = counts.view(size, *[1] * (held.dim() - 1 - dim))
        total = torch.where(counts > 0, total / (counts + keeps) if op == "mean" else total, held)
    return total.to(held.dtype).contiguous()


def _at_places(held: Tensor, places: Tensor, values: Tensor, *how: Any) -> Tensor:
    """`places` count through `held` as if it were contiguous."""
    return _combined(held.flatten(), 0, places.flatten(), values.flatten(), *how).view(held.shape)


def _places(held: Tensor) -> Tensor:
    return torch.arange(held.numel(), device=held.device).view(held.shape)


def _along(held: Tensor, dim: int, index: Tensor, values: Tensor, *how: Any) -> Any:
    whole, rank = torch.atleast_1d(held), max(held.dim(), 1)
    if (
        not -rank <= dim < rank
        or index.dim() > 1
        or index.dtype not in _INDICES
        or values.dtype != held.dtype
    ):
        return NotImplemented
    dim, values = dim % rank, torch.atleast_1d(values)
    if values.shape != (*whole.shape[:dim], index.numel(), *whole.shape[dim + 1 :]):
        return NotImplemented
    return _combined(whole, dim, index.flatten(), values, *how).view(held.shape)


@covers("index_add")
def _index_add(held: Tensor, dim: int, index: Tensor, values: Tensor, *, alpha: Any = 1) -> Any:
    return _along(held, dim, index, values if alpha == 1 else values * alpha)


@covers("index_reduce")
def _index_reduce(
    held: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    return (
        _along(held, dim, index, values, reduce, include_self)
        if reduce in ("prod", "mean")
        else NotImplemented
    )


@covers("scatter_add scatter_reduce.two")
def _scatter_reduce(
    held: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str = "sum", *, include_self: bool = True
) -> Any:
    whole, index, values = torch.atleast_1d(held, index, values)
    rank = whole.dim()
    if reduce not in _ORDERED or not (index.dim() == values.dim() == rank and -rank <= dim < rank):
        return NotImplemented
    dim, how = dim % rank, (_ORDERED[reduce], include_self)
    others = [each for each in range(rank) if each != dim]
    fits = all(index.shape[each] <= whole.shape[each] for each in others) and index.dtype in _INDICES
    if (
        not fits
        or values.dtype != held.dtype
        or any(a > b for a, b in zip(index.shape, values.shape, strict=True))
    ):
        return NotImplemented
    values = values[tuple(map(slice, index.shape))]
    if all(
        known(index.stride(each) == 0) and known(index.shape[each] == whole.shape[each] > 0)
        for each in others
    ):
        line = index[tuple(slice(None) if each == dim else 0 for each in range(rank))]
        return _combined(whole, dim, line, values, *how).view(held.shape)
    return _at_places(held, _places(whole).gather(dim, index), values, *how)


@covers("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(held: Tensor, dim: int, index: Tensor, values: Any, *, reduce: str | None = None) -> Any:
    """Applying one number again and again has no order."""
    ordered = reduce in ("add", "multiply") and isinstance(values, Tensor)
    return _scatter_reduce(held, dim, index, values, str(reduce)) if ordered else NotImplemented


@covers("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    held: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    if not accumulate or values.dtype != held.dtype or not held.numel() or not held.dim():
        return NotImplemented
    values, (first, *rest) = values.to(held.device), indices
    if first is not None and first.dtype in _INDICES and all(each is None for each in rest):
        first = first.to(held.device)
        rows = values.expand(*first.shape, *held.shape[1:]).reshape(first.numel(), *held.shape[1:])
        return _combined(held, 0, torch.where(first < 0, first + held.shape[0], first).flatten(), rows)
    places = torch.ops.aten.index.Tensor(_places(held), indices)
    return _at_places(held, places, values.expand(places.shape))


@covers("put")
def _put(held: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Any:
    if (
        not accumulate
        or values.dtype != held.dtype
        or index.numel() != values.numel()
        or index.dtype != torch.int64
    ):
        return NotImplemented
    return _at_places(held, torch.where(index < 0, index + held.numel(), index), values)


@covers("embedding_dense_backward")
def _embedding_backward(grad: Tensor, index: Tensor, size: int, padding: int, by_frequency: bool) -> Any:
    index = index.flatten()
    rows = grad.reshape(index.shape[0], grad.shape[-1])
    rows = rows if padding < 0 else rows.masked_fill((index == padding)[:, None], 0)
    if not by_frequency:
        return redux.group_reduce.default("sum", rows, index, size, 0)
    return _combined(rows.new_zeros(size, rows.shape[1]), 0, index, rows, "mean", False)
