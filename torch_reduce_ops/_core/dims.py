"""Checks dims as torch does."""

from __future__ import annotations

from collections.abc import Sequence

Dims = int | Sequence[int] | None
_MOST_DIMS = 64


def wrap_dims(op: str, rank: int, given: Sequence[int]) -> tuple[int, ...]:
    """Ascending and not negative. A 0-d tensor takes dim 0 and -1, and has nothing to reduce."""
    if rank > _MOST_DIMS:
        raise RuntimeError(f"redux::{op}: only tensors with up to {_MOST_DIMS} dims are supported")
    limit = max(rank, 1)
    dims: list[int] = []
    for each in map(int, given):
        if not -limit <= each < limit:
            raise IndexError(
                f"redux::{op}: Dimension out of range "
                f"(expected to be in range of [{-limit}, {limit - 1}], but got {each})"
            )
        dim = list(range(limit))[each]  # Unlike `%`, this makes Dynamo specialize a symbolic dim.
        if dim in dims:
            raise RuntimeError(f"redux::{op}: dim {dim} appears multiple times in the list of dims")
        dims.append(dim)
    return tuple(sorted(dims)) if rank else ()


def kept_shape(shape: Sequence[int], dims: Sequence[int], keepdim: bool) -> tuple[int, ...]:
    return tuple([1 if dim in dims else size for dim, size in enumerate(shape) if keepdim or dim not in dims])
