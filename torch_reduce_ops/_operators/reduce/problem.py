"""The *problems* that describe a reduction to a backend: a recipe and a layout, without any tensor.

A *recipe* (`_core/recipe.py`) gives the dtypes and the arithmetic. It is *ordered* if its bits depend on the
order of combining, as a float sum's do, and *indexed* for argmax and argmin. A *row* is the sequence of
elements that are reduced to one result.

Most layouts merge into two kept dims and two reduced ones, which makes a ReduceProblem. Any other layout is a
ViewProblem, which only `cuda` takes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torch_reduce_ops._core.geometry import VECTOR_BYTES, Dim, collapse
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import Recipe

_SHORTEST_RUN = 16
"""Kernels assume that 32 bytes of a row of floats lie in at most two runs."""

_MOST_VIEW_DIMS = 8


class Geometry(NamedTuple):
    """A collapsed layout, with one row of `length` elements for each index (outer, inner).

    A row is made of runs of `run_length` elements, which start `run_stride` apart. It has several runs only
    if `reduce_stride` is 1. If there is only one kept dim, it is `inner`. Strides count elements, and those
    of a kept dim of size 1 are 0.

    Two examples, both of contiguous inputs:

        (5, 100, 7) over dim 1:          outer=5, inner=7, length=100, reduce_stride=7, and one run
        (8, 3, 32, 32) over (0, 2, 3):   outer=1, inner=3, length=8192, run_length=1024, run_stride=3072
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
        """Whether the result of row r goes to out[r]."""
        inner_is_dense = self.inner == 1 or self.out_inner_stride == 1
        return inner_is_dense and (self.outer == 1 or self.out_outer_stride == self.inner)

    @property
    def span(self) -> int:
        """The number of elements from the input's first to just past its last."""
        last_row = (self.outer - 1) * self.outer_stride + (self.inner - 1) * self.inner_stride
        return last_row + (self.runs - 1) * self.run_stride + (self.run_length - 1) * self.reduce_stride + 1


def reduce_geometry(kept: Sequence[Dim], reduced: Sequence[Dim], any_order: bool) -> Geometry | None:
    """Collapses a layout, or returns None if too many dims are left.

    A kept dim is (size, input stride, out stride), and a reduced one is (size, input stride). With
    `any_order`, the order of a row's elements does not matter, so the reduced dims may be permuted.
    """
    kept = collapse(sorted(kept, key=lambda dim: dim[1:], reverse=True))
    reduced = collapse(sorted(reduced, key=lambda dim: dim[1], reverse=True) if any_order else reduced)
    if len(kept) > 2 or len(reduced) > 2:
        return None
    outer, outer_stride, out_outer_stride = kept[0] if len(kept) == 2 else (1, 0, 0)
    inner, inner_stride, out_inner_stride = kept[-1] if kept else (1, 0, 0)
    runs, run_stride = reduced[0] if len(reduced) == 2 else (1, 0)
    run_length, reduce_stride = reduced[-1] if reduced else (1, 1)
    if runs > 1 and (reduce_stride != 1 or run_length < _SHORTEST_RUN):
        return None
    strides = outer_stride, inner_stride, reduce_stride, out_outer_stride, out_inner_stride
    return Geometry(outer, inner, runs * run_length, *strides, run_length, run_stride)


def kept_and_reduced(input: Operand, dims: Sequence[int], out: Operand) -> tuple[list[Dim], list[Dim]]:
    """Returns the kept and the reduced dims, as `reduce_geometry` takes them.

    Dims of size 1 are left out, so it does not matter whether `out` keeps the reduced dims.
    """
    kept: list[Dim] = []
    reduced: list[Dim] = []
    out_strides = (stride for size, stride in zip(out.shape, out.strides, strict=True) if size > 1)
    for dim, (size, stride) in enumerate(zip(input.shape, input.strides, strict=True)):
        if size > 1 and dim in dims:
            reduced.append((size, stride))
        elif size > 1:
            kept.append((size, stride, next(out_strides)))
    return kept, reduced


@dataclass(frozen=True)
class ReduceProblem:
    """A reduction with at least one row, of at least one element. Its buffers are "input" and "out"."""

    device: torch.device
    recipe: Recipe
    geometry: Geometry
    # The addresses of the two buffers, modulo 16 bytes.
    input_misalignment: int
    out_misalignment: int
    # Whether each chunk of 8192 elements has been reduced already, so that all that is left is to combine
    # ("fold") the chunks' totals from left to right. "input" is then a contiguous [row][chunk] array of
    # accumulators, which the kernel may overwrite.
    folds_only: bool = False

    @staticmethod
    def of(recipe: Recipe, input: Operand, dims: Sequence[int], out: Operand) -> ReduceProblem | None:
        """Returns the problem of reducing `input` over `dims` into `out`, if that layout collapses."""
        any_order = not recipe.ordered and not recipe.indexed
        geometry = reduce_geometry(*kept_and_reduced(input, dims, out), any_order)
        if geometry is None:
            return None
        return ReduceProblem(input.device, recipe, geometry, input.misalignment, out.misalignment)

    @property
    def element_size(self) -> int:
        return self.recipe.element.itemsize

    @property
    def input_bytes(self) -> int:
        return self.geometry.rows * self.geometry.length * self.element_size

    @property
    def suits_single_loads(self) -> bool:
        """Whether a kernel that loads one element at a time can keep up with the memory."""
        return self.element_size > 1 and not self.recipe.indexed

    def aligned(self, *counts: int, to: int = VECTOR_BYTES) -> bool:
        """Returns whether the input's address, and these counts of elements, are multiples of `to` bytes."""
        return self.input_misalignment % to == 0 and all(n * self.element_size % to == 0 for n in counts)


class View(NamedTuple):
    """An input's layout as it is, not collapsed. It mirrors the struct in csrc/common/view.h."""

    rank: int
    reduced: int  # Bit d is set if dim d is reduced.
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


def view_of(sizes: Sequence[int], strides: Sequence[int], dims: Sequence[int]) -> View | None:
    """Returns the View of a reduction over `dims`, or None if the input has too many dims."""
    if len(sizes) > _MOST_VIEW_DIMS:
        return None
    padding = (0,) * (_MOST_VIEW_DIMS - len(sizes))
    return View(len(sizes), sum(1 << dim for dim in dims), (*sizes, *padding), (*strides, *padding))


class ViewProblem(NamedTuple):
    """A reduction for a kernel that takes any strides. "input" is not empty, and "out" is contiguous."""

    device: torch.device
    recipe: Recipe
    view: View
