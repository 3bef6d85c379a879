"""A reduction as its kernels see it: a recipe, and a layout collapsed to a few dims."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torch_reduce_ops._core.geometry import VECTOR_BYTES, Dim, collapse
from torch_reduce_ops._core.recipe import Recipe

_SHORTEST_RUN = 16
"""Kernels assume that 32 bytes of a row of floats lie in at most two runs."""

_MOST_VIEW_DIMS = 8


class Geometry(NamedTuple):
    """One result for each (outer, inner), over a row of `length`. Strides count elements.

    A row is `length / run_length` runs, `run_stride` apart; there are several only where
    `reduce_stride` is 1. If only one kept dim is left, it is `inner`. A kept dim of size 1 has
    strides of 0.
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
    def has_dense_results(self) -> bool:
        """Whether row r's result goes to out[r]."""
        inner = self.inner == 1 or self.out_inner_stride == 1
        return inner and (self.outer == 1 or self.out_outer_stride == self.inner)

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


@dataclass(frozen=True)
class ReduceProblem:
    """At least one result, each over at least one element."""

    device: torch.device
    recipe: Recipe
    geometry: Geometry
    input_misalignment: int
    out_misalignment: int
    # If so, the input is a dense [row][chunk] of the chunks' totals, and may be overwritten.
    folds_only: bool = False

    @property
    def element_size(self) -> int:
        return self.recipe.element.itemsize

    @property
    def input_bytes(self) -> int:
        return self.geometry.rows * self.geometry.length * self.element_size

    @property
    def suits_single_loads(self) -> bool:
        """Whether a kernel that loads an element at a time can keep up with the memory."""
        return self.element_size > 1 and not self.recipe.indexed

    def aligned(self, *counts: int, to: int = VECTOR_BYTES) -> bool:
        """Whether the input's address, and these counts of elements, are multiples of `to` bytes."""
        return self.input_misalignment % to == 0 and all(n * self.element_size % to == 0 for n in counts)


class View(NamedTuple):
    """A layout that has not been collapsed: the twin of csrc/common/view.h. The result is contiguous."""

    rank: int
    reduced: int  # A bit for each dim.
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


def view_of(sizes: Sequence[int], strides: Sequence[int], dims: Sequence[int]) -> View | None:
    """None if it has too many dims."""
    rank = len(sizes)
    spare = (0,) * (_MOST_VIEW_DIMS - rank)
    view = View(rank, sum(1 << dim for dim in dims), (*sizes, *spare), (*strides, *spare))
    return view if rank <= _MOST_VIEW_DIMS else None


class ViewProblem(NamedTuple):
    """For a kernel that takes any strides. The input is not empty."""

    device: torch.device
    recipe: Recipe
    view: View
