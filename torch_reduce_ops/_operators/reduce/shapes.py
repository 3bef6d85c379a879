"""The dims that a reduction covers and the shape of its result, by torch's rules. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_reduce_ops._core.dims import Dims, kept_shape, wrap_dims
from torch_reduce_ops._core.recipe import Combine
from torch_reduce_ops._core.torch_private.compiler import known

from ..reductions import Reduction, Result


def reduced_dims(reduction: Reduction, rank: int, dim: Dims) -> tuple[int, ...]:
    given = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    everything = not given and (dim is None or reduction.result is not Result.TRUTH)
    return wrap_dims(reduction.name, rank, range(rank) if everything else given)


def _check_not_empty(reduction: Reduction, shape: Sequence[int], dims: Sequence[int], dim: Dims) -> None:
    empty = [each for each in dims if known(shape[each] == 0)]
    if not empty:
        return
    op = f"redux::{reduction.name}"
    if reduction.takes_ord:
        raise RuntimeError(
            f"{op}: cannot compute the inf norm over the empty dim {empty[0]}: it has no identity"
        )
    if dim is None or (isinstance(dim, Sequence) and not dim):
        error = IndexError if reduction.result is Result.INDEX else RuntimeError
        raise error(f"{op}: Expected reduction dim to be specified for input.numel() == 0")
    raise IndexError(f"{op}: Expected reduction dim {empty[0]} to have non-zero size")


class ReducedShape(NamedTuple):
    dims: tuple[int, ...]
    shape: tuple[int, ...]


def reduced_shape(
    reduction: Reduction, shape: Sequence[int], dim: Dims, keepdim: bool, ord: float
) -> ReducedShape:
    dims = reduced_dims(reduction, len(shape), dim)
    if reduction.steps(ord)[1] in (Combine.MAX, Combine.MIN, Combine.ARGMAX, Combine.ARGMIN):
        _check_not_empty(reduction, shape, dims, dim)
    return ReducedShape(dims, kept_shape(shape, dims, keepdim))
