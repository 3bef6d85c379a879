"""Reduces an input that must be copied, but is too large to copy whole, one piece at a time.

Think of the input as a matrix with one row for each result. A *piece* is a rectangle of that matrix, and all
pieces pass through the same temporary. If a row takes several pieces, each is reduced to unrounded *partial*
totals, which a last stage combines.

An *ordered* reduction, which is a float sum or product, adds each *chunk* of 8192 elements as a binary tree
(docs/order.md). So pieces start at multiples of the chunk size, and the bits are those of an uncut row.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from torch_reduce_ops._core.geometry import ceil_div, collapse, contiguous_strides
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import CHUNK
from torch_reduce_ops._runtime.planner import Planner

from . import stages
from .problem import kept_and_reduced


class _Box(NamedTuple):
    """A part of a range of row-major indices that is one strided view."""

    position: int  # The offset of its first element from the start of the range.
    corner: tuple[int, ...]  # The index of that element in each dim.
    shape: tuple[int, ...]


def _boxes(shape: Sequence[int], indices: range) -> Iterator[_Box]:
    """Yields the fewest boxes that make up a range of the row-major indices of `shape`.

    For shape (3, 4) and range(2, 11), these are the boxes A, B and C:

        . . A A
        B B B B
        C C C .
    """
    steps, index = contiguous_strides(shape), indices.start
    while index < indices.stop:
        corner = tuple(index // step % size for step, size in zip(steps, shape, strict=True))
        # The box goes along the slowest dim in which a whole step starts here and fits.
        dim = next(dim for dim, step in enumerate(steps) if not index % step and index + step <= indices.stop)
        count = min(shape[dim] - corner[dim], (indices.stop - index) // steps[dim])
        yield _Box(index - indices.start, corner, (*[1] * dim, count, *shape[dim + 1 :]))
        index += count * steps[dim]


def _slice(operand: Operand, corner: Sequence[int], shape: Sequence[int]) -> Operand:
    return operand.as_strided(shape, operand.strides, sum(map(operator.mul, corner, operand.strides)))


def _ranges(total: int, step: int) -> list[range]:
    return [range(start, min(start + step, total)) for start in range(0, total, step)]


class Pieces:
    """Plans a reduction in pieces of `height` rows by `width` elements, of about `most_elements` each."""

    def __init__(self, planner: Planner, task: stages.Task, most_elements: int) -> None:
        self.planner, self.task, self.recipe = planner, task, task.recipe
        kept, reduced = kept_and_reduced(task.input, task.dims, task.out)
        kept = collapse(sorted(kept, key=lambda dim: -dim[1])) or [(1, 0, 0)]
        self.kept_shape, kept_strides, out_strides = zip(*kept, strict=True)
        self.row_shape, row_strides = zip(*collapse(reduced) or [(1, 0)], strict=True)
        self.input = task.input.as_strided(self.kept_shape + self.row_shape, kept_strides + row_strides)
        self.out = task.out.as_strided(self.kept_shape, out_strides)
        self.rows = math.prod(self.kept_shape)

        # A piece is longest in the direction in which the input's memory runs, and is laid out that way.
        self.column_major = self.rows > 1 and kept_strides[-1] < min(row_strides)
        widest = most_elements // self.rows if self.column_major else most_elements
        self.width = min(max(widest // CHUNK, 1) * CHUNK, task.length)
        self.height = min(max(most_elements // self.width, 1), self.rows)
        self.column_ranges = _ranges(task.length, self.width)
        self.piece_memory = planner.temporary([self.height * self.width], task.element)

    def plan(self) -> None:
        """Adds all of the task's steps."""
        if len(self.column_ranges) == 1:
            for rows, results in self._row_ranges():
                piece = self._copy_piece(rows, range(self.width), self.width)
                stages.reduce_last_dim(self.planner, self.recipe, piece, results)
        elif self.recipe.indexed:
            self._plan_long_rows_with_indices()
        else:
            self._plan_long_rows()

    def _row_ranges(self) -> Iterator[tuple[range, Operand]]:
        """Yields each range of rows with a temporary for its results, and then copies those into `out`."""
        results = self.planner.temporary([self.height], self.task.written_dtype)
        for rows in _ranges(self.rows, self.height):
            yield rows, results.view(len(rows))
            for box in _boxes(self.kept_shape, rows):
                source = results.as_strided(box.shape, contiguous_strides(box.shape), box.position)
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
            self.planner.copy(piece.as_strided(source.shape, strides, offset), source, self.task.drop_nan)
        self.planner.fill(piece.narrow(1, len(columns), width - len(columns)), self.recipe.identity)
        return piece

    def _plan_long_rows(self) -> None:
        """Gives a row one partial for each chunk if the order matters, and otherwise one for each piece."""
        first_stage = stages.first_stage(self.recipe)
        per_partial = CHUNK if self.recipe.ordered else self.width
        shape = self.height, ceil_div(self.task.length, per_partial)
        all_partials = self.planner.temporary(shape, first_stage.result)
        for rows, results in self._row_ranges():
            partials = all_partials.narrow(0, 0, len(rows))
            for columns in self.column_ranges:
                count = ceil_div(len(columns), per_partial)
                length = CHUNK if self.recipe.ordered else len(columns)
                piece = self._copy_piece(rows, columns, count * length)
                row_stride, stride = piece.strides
                parts = piece.as_strided((len(rows), count, length), (row_stride, length * stride, stride))
                totals = partials.narrow(1, columns.start // per_partial, count)
                stages.reduce_last_dim(self.planner, first_stage, parts, totals)
            stages.finish_partials(self.planner, self.task, partials, results)

    def _plan_long_rows_with_indices(self) -> None:
        """Finds the argmax or argmin of each piece, and then the piece with the row's first extreme."""
        planner, gather = self.planner, torch.ops.aten.gather.out
        all_indices = planner.temporary((self.height, len(self.column_ranges)), torch.int64)
        all_extremes = planner.temporary(all_indices.shape, self.task.element)
        best_pieces = planner.temporary([self.height], torch.int64)
        for rows, results in self._row_ranges():
            indices, extremes = all_indices.narrow(0, 0, len(rows)), all_extremes.narrow(0, 0, len(rows))
            for number, columns in enumerate(self.column_ranges):
                piece, index = self._copy_piece(rows, columns, len(columns)), indices.narrow(1, number, 1)
                stages.reduce_last_dim(planner, self.recipe, piece, index)
                # The arguments of `gather` are (input, dim, index, sparse_grad, out).
                planner.add_torch_op(gather, piece, 1, index, False, extremes.narrow(1, number, 1))
                # This turns an index in the piece into one in the row. The last argument is `alpha`.
                planner.add_torch_op(torch.ops.aten.add_.Scalar, index, columns.start, 1)
            best_piece = best_pieces.view(len(rows), 1)
            stages.reduce_last_dim(planner, self.recipe, extremes, best_piece)
            planner.add_torch_op(gather, indices, 1, best_piece, False, results.view(len(rows), 1))
