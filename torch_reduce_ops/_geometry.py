"""Collapses sizes and strides to the few dims that kernels walk. Pure: no tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

ADD_RANK = 4
_SHORTEST_RUN = 16

Dim = tuple[int, ...]
"""A size, then its stride in each operand."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, step: int) -> int:
    return ceil_div(n, step) * step


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def previous_power_of_two(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def dense_strides(sizes: Sequence[int], fastest_first: Iterable[int]) -> tuple[int, ...]:
    strides, step = [0] * len(sizes), 1
    for dim in fastest_first:
        strides[dim] = step
        step = step * sizes[dim]
    return tuple(strides)


def contiguous_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(sizes, reversed(range(len(sizes))))


def collapse(dims: Iterable[Dim]) -> list[Dim]:
    """Drops dims of size 1 and merges neighbours that every operand allows. Slowest dim first."""
    merged: list[Dim] = []
    for size, *strides in dims:
        if size == 1:
            continue
        if merged and all(slow == size * fast for slow, fast in zip(merged[-1][1:], strides, strict=True)):
            size *= merged.pop()[0]
        merged.append((size, *strides))
    return merged


class Geometry(NamedTuple):
    """One result for each (outer, inner), over a row of `length`. Strides count elements.

    A row is `length / run_length` runs, `run_stride` apart; there are several only where
    `reduce_stride` is 1. If only one kept dim is left, it is `inner`. A kept dim of size 1 has
    strides of 0. The order of the fields matches csrc/common/arguments.h.
    """

    outer: int
    inner: int
    length: int
    outer_stride: int
    inner_stride: int
    reduce_stride: int
    out_outer_stride: int
    out_inner_stride: int
    run_length: int
    run_stride: int

    @property
    def rows(self) -> int:
        return self.outer * self.inner

    @property
    def runs(self) -> int:
        return self.length // self.run_length

    @property
    def span(self) -> int:
        """Elements from the input's first to just past its last."""
        kept = (self.outer - 1) * self.outer_stride + (self.inner - 1) * self.inner_stride
        return kept + (self.runs - 1) * self.run_stride + (self.run_length - 1) * self.reduce_stride + 1


def reduce_geometry(kept: Sequence[Dim], reduced: Sequence[Dim], any_order: bool) -> Geometry | None:
    """None if the layout has too many dims. `kept` has input and out strides, `reduced` the input's."""
    kept = collapse(sorted(kept, key=lambda dim: dim[1:], reverse=True))
    reduced = collapse(sorted(reduced, key=lambda dim: dim[1], reverse=True) if any_order else reduced)
    if len(kept) > 2 or len(reduced) > 2:
        return None
    outer, inner = [(1, 0, 0), (1, 0, 0), *kept][-2:]
    (runs, run_stride), (run_length, stride) = [(1, 0), (1, 1), *reduced][-2:]
    if runs == 1:
        run_stride = 0
    elif stride != 1 or run_length < _SHORTEST_RUN:
        return None
    length = runs * run_length
    return Geometry(
        outer[0], inner[0], length, outer[1], inner[1], stride, outer[2], inner[2], run_length, run_stride
    )


class AddGeometry(NamedTuple):
    """Sizes and each operand's strides, from `out`'s fastest dim. Unused dims have size 1, stride 0."""

    sizes: tuple[int, ...]
    left: tuple[int, ...]
    right: tuple[int, ...]
    out: tuple[int, ...]

    @property
    def count(self) -> int:  # type: ignore[override]
        return prod(self.sizes)

    @property
    def rank(self) -> int:
        return max(1, sum(size > 1 for size in self.sizes))

    @property
    def flat(self) -> bool:
        return self.rank == 1 and self.left[0] == self.right[0] == self.out[0] == 1

    @property
    def turned(self) -> bool:
        """Whether `right` is fastest along dim 1, so that square tiles pay."""
        return min(self.sizes[:2]) >= 16 and 0 < self.right[1] < self.right[0]

    def span(self, strides: tuple[int, ...]) -> int:
        return 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, strides, strict=True))


def _fastest(dims: Sequence[Dim], operand: int) -> int:
    moving = [(dim[operand], index) for index, dim in enumerate(dims) if dim[operand]]
    return min(moving)[1] if moving and dims[0][operand] else 0


def add_geometry(dims: Sequence[Dim]) -> tuple[AddGeometry, bool] | None:
    """The geometry, and whether it swaps the inputs. None if the layout has too many dims.

    `dims` has left, right and out strides. An input that lies across `out` becomes `right`, with its
    fastest dim second.
    """
    dims = collapse(sorted(dims, key=lambda dim: dim[3], reverse=True))[::-1]
    if not dims:
        dims.append((1, 1, 1, 1))
    if len(dims) > ADD_RANK:
        return None
    swapped = _fastest(dims, 1) > 0 and _fastest(dims, 2) == 0
    if across := _fastest(dims, 1 if swapped else 2):
        dims.insert(1, dims.pop(across))
    sizes, left, right, out = zip(*dims, *[(1, 0, 0, 0)] * (ADD_RANK - len(dims)), strict=True)
    return AddGeometry(sizes, *((right, left) if swapped else (left, right)), out), swapped
