"""Checks the `dim` arguments of operators, with torch's rules and error messages."""

from __future__ import annotations

from collections.abc import Sequence

Dims = int | Sequence[int] | None
"""A `dim` argument as a user passes it."""

_MOST_DIMS = 64


def wrap_dims(op: str, rank: int, dims: Sequence[int]) -> tuple[int, ...]:
    """Checks some dims of a tensor that has `rank` dims, and returns them non-negative and sorted.

    A 0-d tensor accepts dims 0 and -1, but has nothing to reduce, so the result is then empty. `op` is the
    operator's name, for errors.
    """
    if rank > _MOST_DIMS:
        raise RuntimeError(f"redux::{op}: only tensors with up to {_MOST_DIMS} dims are supported")
    limit = max(rank, 1)
    wrapped_dims: list[int] = []
    for dim in map(int, dims):
        if not -limit <= dim < limit:
            raise IndexError(
                f"redux::{op}: Dimension out of range "
                f"(expected to be in range of [{-limit}, {limit - 1}], but got {dim})"
            )
        wrapped = list(range(limit))[dim]  # Unlike `%`, this makes Dynamo specialize a symbolic dim.
        if wrapped in wrapped_dims:
            raise RuntimeError(f"redux::{op}: dim {wrapped} appears multiple times in the list of dims")
        wrapped_dims.append(wrapped)
    return tuple(sorted(wrapped_dims)) if rank else ()


def kept_shape(shape: Sequence[int], dims: Sequence[int], keepdim: bool) -> tuple[int, ...]:
    """Returns the shape that is left after reducing `dims`, which are non-negative."""
    return tuple([1 if dim in dims else size for dim, size in enumerate(shape) if keepdim or dim not in dims])
