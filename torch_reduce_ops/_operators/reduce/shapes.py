"""The dims that a reduction covers and the shape of its result, by torch's rules. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence

from torch_reduce_ops._core.dims import Dims, kept_shape, wrap_dims
from torch_reduce_ops._core.recipe import Combine
from torch_reduce_ops._core.torch_private.compiler import known

from ..reductions import Reduction, Result

_EXTREMES = Combine.MAX, Combine.MIN, Combine.ARGMAX, Combine.ARGMIN


def reduced_dims(reduction: Reduction, rank: int, dim: Dims) -> tuple[int, ...]:
    """Checks the argument `dim`, and returns the dims that it names, ascending and not negative.

    As in torch, an empty list means all dims, except for `any` and `all`, where it means none.
    """
    named = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    means_all = not named and (dim is None or reduction.result is not Result.TRUTH)
    return wrap_dims(reduction.name, rank, range(rank) if means_all else named)


def _error_for_an_empty_extreme(reduction: Reduction, dim: Dims, empty_dim: int) -> Exception:
    """Returns the error that torch raises for a maximum or a minimum of no elements."""
    op = f"redux::{reduction.name}"
    if reduction.takes_ord:
        return RuntimeError(
            f"{op}: cannot compute the inf norm over the empty dim {empty_dim}: it has no identity"
        )
    if dim is None or (isinstance(dim, Sequence) and not dim):
        error = IndexError if reduction.result is Result.INDEX else RuntimeError
        return error(f"{op}: Expected reduction dim to be specified for input.numel() == 0")
    return IndexError(f"{op}: Expected reduction dim {empty_dim} to have non-zero size")


def reduced_shape(
    reduction: Reduction, shape: Sequence[int], dim: Dims, keepdim: bool, ord: float
) -> tuple[int, ...]:
    """Checks a call on an input of this shape, and returns the result's shape."""
    dims = reduced_dims(reduction, len(shape), dim)
    _, combine, _ = reduction.steps(ord)
    for reduced_dim in dims:
        if combine in _EXTREMES and known(shape[reduced_dim] == 0):
            raise _error_for_an_empty_extreme(reduction, dim, reduced_dim)
    return kept_shape(shape, dims, keepdim)
