"""Reduces an input that must be copied, and is too large to copy whole, one piece at a time.

A piece is a range of the rows by a range of their elements. The latter starts at a chunk.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dtypes import plain
from torch_reduce_ops._core.geometry import Dim, ceil_div, collapse, round_up
from torch_reduce_ops._core.recipe import CHUNK

from .stages import Stage, Stages

Copy = Callable[[Tensor, Tensor], None]
"""Converts a view of the input into a view of the scratch memory, which comes first."""


class _Box(NamedTuple):
    """A part of a flat range that is one strided view. `offsets` has one for each operand."""

    places: slice
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]

    def strides(self, dims: Sequence[Dim], operand: int) -> list[int]:
        return [dim[1 + operand] for dim in dims[len(dims) - len(self.sizes) :]]


def _boxes(dims: Sequence[Dim], covered: range) -> Iterator[_Box]:
    """The fewest views that make up this range of the dims' row-major order."""
    sizes, at = [dim[0] for dim in dims], covered.start
    steps = [math.prod(sizes[dim + 1 :]) for dim in range(len(dims))]
    while at < covered.stop:
        index = [at // step % size for step, size in zip(steps, sizes, strict=True)]
        dim = next(dim for dim, step in enumerate(steps) if at % step == 0 and at + step <= covered.stop)
        count = min(sizes[dim] - index[dim], (covered.stop - at) // steps[dim])
        offsets = (sum(map(int.__mul__, index, strides)) for strides in [*zip(*dims, strict=True)][1:])
        first, at = at - covered.start, at + count * steps[dim]
        yield _Box(slice(first, at - covered.start), (count, *sizes[dim + 1 :]), tuple(offsets))


def _ranges(total: int, step: int) -> Iterator[range]:
    return (range(start, min(start + step, total)) for start in range(0, total, step))


class _Pieces:
    def __init__(
        self,
        stages: Stages,
        kept: Sequence[Dim],
        reduced: Sequence[Dim],
        dtype: torch.dtype,
        copy: Copy,
        most: int,
    ) -> None:
        self.stages, self.dtype, self.copy = stages, dtype, copy
        self.kept = collapse(sorted(kept, key=lambda dim: -dim[1])) or [(1, 0, 0)]
        self.reduced = collapse(reduced) or [(1, 0)]
        self.rows, length = math.prod(dim[0] for dim in self.kept), stages.length
        # A piece is longest the way that the input's memory runs, and is laid out so.
        self.as_columns = self.rows > 1 and self.kept[-1][1] < min(stride for _, stride in self.reduced)
        width = max(most // (self.rows if self.as_columns else 1) // CHUNK, 1) * CHUNK
        self.width = min(width, length)
        self.height = min(max(most // self.width, 1), self.rows)
        self.planned = cache(self._plan)
        self.finished = cache(self._plan_finish)
        # All is planned now, so that a backend that refuses does so before anything is written.
        for height in {self.height, self.rows % self.height} - {0}:
            for width in {self.width, length % self.width} - {0}:
                self.planned(height, self._padded(width))
            if self.width < length:
                self.finished(height)

    @property
    def _in_chunks(self) -> bool:
        return self.stages.recipe.ordered and self.width < self.stages.length

    def _padded(self, width: int) -> int:
        return round_up(width, CHUNK) if self._in_chunks else width

    def _strides(self, height: int, width: int) -> tuple[int, int]:
        return (1, height) if self.as_columns else (width, 1)

    def _plan(self, height: int, width: int) -> Stage:
        """From a piece to a row of partials, or to the one result, for each of its rows."""
        down, across = self._strides(height, width)
        recipe, part = (self.stages.first, CHUNK) if self._in_chunks else (self.stages.recipe, width)
        stage = self.stages.stage(recipe, [(height, down), (width // part, part * across)], (part, across))
        assert stage is not None
        return stage

    def _plan_finish(self, height: int) -> Stage:
        recipe = self.stages.recipe
        count = ceil_div(self.stages.length, CHUNK if recipe.ordered else self.width)
        if recipe.indexed:
            return self.stages.over_rows(recipe, [height], count)
        last = self.stages.last([height], count)

        def finish(partials: Tensor) -> Tensor:
            last(partials, results := partials.new_empty(height, dtype=recipe.result))
            return results

        return finish

    def _copied(self, input: Tensor, rows: range, places: range) -> Tensor:
        shape = len(rows), self._padded(len(places))
        piece = input.new_empty_strided(shape, self._strides(*shape), dtype=self.dtype)
        for down, across in itertools.product(_boxes(self.kept, rows), _boxes(self.reduced, places)):
            sizes = *down.sizes, *across.sizes
            strides = *down.strides(self.kept, 0), *across.strides(self.reduced, 0)
            source = input.as_strided(
                sizes, strides, input.storage_offset() + down.offsets[0] + across.offsets[0]
            )  # type: ignore[arg-type]
            self.copy(piece[down.places, across.places].view(sizes), source)
        if len(places) < shape[1]:
            piece[:, len(places) :].fill_(self.stages.recipe.identity)
        return piece

    def _results(self, input: Tensor, rows: range) -> Tensor:
        indexed, partials, extremes = self.stages.recipe.indexed, [], []
        for places in _ranges(self.stages.length, self.width):
            piece = self._copied(input, rows, places)
            partials.append(self.planned(*piece.shape)(piece))
            if indexed and self.width < self.stages.length:
                extremes.append(piece.gather(1, partials[-1]))
                partials[-1] += places.start
            del piece  # Before the next is allocated.
        if len(partials) == 1:
            return partials[0]
        results = self.finished(len(rows))(torch.cat(extremes or partials, 1))
        return torch.cat(partials, 1).gather(1, results[:, None]) if indexed else results

    def run(self, input: Tensor, out: Tensor) -> None:
        input, out = input.detach(), plain(out)
        for rows in _ranges(self.rows, self.height):
            results = self._results(input, rows).view(-1)
            for box in _boxes(self.kept, rows):
                target = out.as_strided(
                    box.sizes, box.strides(self.kept, 1), out.storage_offset() + box.offsets[1]
                )  # type: ignore[arg-type]
                target.copy_(results[box.places].view(box.sizes))


def in_pieces(
    stages: Stages, kept: Sequence[Dim], reduced: Sequence[Dim], dtype: torch.dtype, copy: Copy, most: int
) -> Kernel:
    """`kept` has the input's and the result's strides. A piece has about `most` elements of `dtype`."""
    pieces = _Pieces(stages, kept, reduced, dtype, copy, most)
    return Kernel(f"from a copy of the input, in pieces of {pieces.height}x{pieces.width}", pieces.run)
