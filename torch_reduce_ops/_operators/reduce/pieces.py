"""Reduces an input that must be copied, but is too large to copy whole, one piece at a time.

Think of the input as a matrix with one row for each result. A piece is a rectangle of that matrix, and all
pieces pass through the same temporary. If a row takes several pieces, each starts at a multiple of the chunk
size and is reduced to partials. A last stage then combines the row's partials.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from torch_reduce_ops._core.geometry import ceil_div, collapse, contiguous_strides, round_up
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import CHUNK, Recipe
from torch_reduce_ops._runtime.planner import Planner

from . import stages
from .problem import kept_and_reduced


class _Box(NamedTuple):
    """A part of a range of row-major indices that is one strided view."""

    position: int  # Of its first element, counted from the start of the range.
    corner: tuple[int, ...]  # The index of that element in each dim.
    shape: tuple[int, ...]


def _boxes(shape: Sequence[int], indices: range) -> Iterator[_Box]:
    """Yields the fewest boxes that make up a range of the row-major indices of `shape`."""
    steps, index = contiguous_strides(shape), indices.start
    while index < indices.stop:
        corner = tuple(index // step % size for step, size in zip(steps, shape, strict=True))
        dim = next(
            dim for dim, step in enumerate(steps) if index % step == 0 and index + step <= indices.stop
        )
        count = min(shape[dim] - corner[dim], (indices.stop - index) // steps[dim])
        yield _Box(index - indices.start, corner, (*[1] * dim, count, *shape[dim + 1 :]))
        index += count * steps[dim]


def _slice(operand: Operand, corner: Sequence[int], shape: Sequence[int]) -> Operand:
    return operand.as_strided(shape, operand.strides, sum(map(operator.mul, corner, operand.strides)))


def _ranges(total: int, step: int) -> list[range]:
    return [range(start, min(start + step, total)) for start in range(0, total, step)]


class Pieces:
    """Plans a reduction in pieces of about `most_elements` elements, which are converted to `dtype`."""

    def __init__(
        self,
        planner: Planner,
        recipe: Recipe,
        input: Operand,
        dims: Sequence[int],
        out: Operand,
        dtype: torch.dtype,
        drop_nan: bool,
        most_elements: int,
    ) -> None:
        self.planner, self.recipe, self.drop_nan = planner, recipe, drop_nan
        kept, reduced = kept_and_reduced(input, dims, out)
        kept = collapse(sorted(kept, key=lambda dim: -dim[1])) or [(1, 0, 0)]
        self.kept_shape, kept_strides, out_strides = zip(*kept, strict=True)
        self.row_shape, row_strides = zip(*collapse(reduced) or [(1, 0)], strict=True)
        self.input = input.as_strided(self.kept_shape + self.row_shape, kept_strides + row_strides)
        self.out = out.as_strided(self.kept_shape, out_strides)
        self.rows, self.length = math.prod(self.kept_shape), math.prod(self.row_shape)

        # A piece is longest in the direction in which the input's memory runs, and is laid out that way.
        self.column_major = self.rows > 1 and kept_strides[-1] < min(row_strides)
        widest = most_elements // self.rows if self.column_major else most_elements
        self.width = min(max(widest // CHUNK, 1) * CHUNK, self.length)
        self.height = min(max(most_elements // self.width, 1), self.rows)
        self.piece_memory = planner.temporary([self.height * self.width], dtype)
        self.results = planner.temporary([self.height], stages.written_dtype(recipe, out))

    def plan(self) -> None:
        """Adds all of the reduction's steps."""
        # A row has one partial for each chunk if the order matters, and otherwise one for each piece.
        partials_per_row = ceil_div(self.length, CHUNK if self.recipe.ordered else self.width)
        shape = self.height, partials_per_row if self.width < self.length else 0
        partials = self.planner.temporary(shape, stages.first_stage(self.recipe).result)
        extremes = self.planner.temporary(shape if self.recipe.indexed else [0], self.recipe.element)
        for rows in _ranges(self.rows, self.height):
            results = self.results.view(len(rows))
            if self.width == self.length:
                piece = self._copy_piece(rows, range(self.length), self.length)
                stages.reduce_last_dim(self.planner, self.recipe, piece, results)
            elif self.recipe.indexed:
                self._find_extremes(rows, partials, extremes, results)
            else:
                self._reduce_long_rows(rows, partials.narrow(0, 0, len(rows)), results)
            for box in _boxes(self.kept_shape, rows):
                source = results.narrow(0, box.position, 1).view(*box.shape)
                self.planner.copy(_slice(self.out, box.corner, box.shape), source)

    def _copy_piece(self, rows: range, columns: range, width: int) -> Operand:
        """Copies a rectangle of the input, pads its rows to `width` with the identity, and returns that."""
        row_stride, column_stride = (1, len(rows)) if self.column_major else (width, 1)
        piece = self.piece_memory.as_strided((len(rows), width), (row_stride, column_stride))
        strides = [step * row_stride for step in contiguous_strides(self.kept_shape)]
        strides += [step * column_stride for step in contiguous_strides(self.row_shape)]
        for down, across in itertools.product(_boxes(self.kept_shape, rows), _boxes(self.row_shape, columns)):
            source = _slice(self.input, down.corner + across.corner, down.shape + across.shape)
            offset = down.position * row_stride + across.position * column_stride
            self.planner.copy(piece.as_strided(source.shape, strides, offset), source, self.drop_nan)
        self.planner.fill(piece.narrow(1, len(columns), width - len(columns)), self.recipe.identity)
        return piece

    def _reduce_long_rows(self, rows: range, partials: Operand, results: Operand) -> None:
        """Reduces rows that take several pieces, by way of `partials`."""
        for number, columns in enumerate(_ranges(self.length, self.width)):
            first, part = (columns.start // CHUNK, CHUNK) if self.recipe.ordered else (number, len(columns))
            piece = self._copy_piece(rows, columns, round_up(len(columns), part))
            parts, (row_stride, column_stride) = piece.shape[1] // part, piece.strides
            piece = piece.as_strided(
                (len(rows), parts, part), (row_stride, part * column_stride, column_stride)
            )
            totals = partials.narrow(1, first, parts)
            stages.reduce_last_dim(self.planner, stages.first_stage(self.recipe), piece, totals)
        stages.finish_partials(self.planner, self.recipe, self.length, partials, results)

    def _find_extremes(self, rows: range, indices: Operand, extremes: Operand, results: Operand) -> None:
        """Does argmax or argmin of rows that take several pieces: first in each piece, then among those."""
        planner, gather = self.planner, torch.ops.aten.gather.out
        indices, extremes = indices.narrow(0, 0, len(rows)), extremes.narrow(0, 0, len(rows))
        for number, columns in enumerate(_ranges(self.length, self.width)):
            piece, index = self._copy_piece(rows, columns, len(columns)), indices.narrow(1, number, 1)
            stages.reduce_last_dim(planner, self.recipe, piece, index)
            extreme = extremes.narrow(1, number, 1)
            planner.add_torch_op(gather, piece, 1, index, False, extreme)
            planner.add_torch_op(torch.ops.aten.add_.Scalar, index, columns.start, 1)
        best_piece = self.piece_memory._replace(dtype=torch.int64).view(len(rows), 1)  # That memory is free.
        stages.reduce_last_dim(planner, self.recipe, extremes, best_piece)
        planner.add_torch_op(gather, indices, 1, best_piece, False, results.view(len(rows), 1))
