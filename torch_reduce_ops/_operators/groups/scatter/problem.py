"""A scatter as the backends see it. `__init__.py` defines entries, destinations, lines and slices."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.recipe import Combine


class Axis(NamedTuple):
    """One dim, or several that have been merged. Strides count elements."""

    size: int = 1
    index_stride: int = 0
    values_stride: int = 0
    target_stride: int = 0


class Scatter(NamedTuple):
    """A scatter's arithmetic and layout. csrc/cpu/scatter/params.h mirrors it."""

    element: torch.dtype
    index_element: torch.dtype
    combine: Combine  # ADD or MULTIPLY.
    averages: bool
    include_self: bool  # Whether the target's old value counts, where an entry names it.
    wraps: bool  # Whether a negative index counts from the end.
    scale: float  # Each value is multiplied by this first.
    destinations: int  # The target's size in the dim that is scattered along.
    outer_lines: Axis
    inner_lines: Axis
    entries: Axis  # Its `target_stride` leads from one destination to the next.
    outer_slices: Axis
    inner_slices: Axis

    @property
    def line_count(self) -> int:
        return self.outer_lines.size * self.inner_lines.size

    @property
    def entry_count(self) -> int:
        return self.line_count * self.entries.size

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.outer_lines, self.inner_lines, self.entries, self.outer_slices, self.inner_slices


class ScatterProblem(NamedTuple):
    """Changes the buffer `target`, by the buffers `index` and `values`. None of the three is empty."""

    device: torch.device
    scatter: Scatter
    aligned: bool  # Whether the target and the values both start at a multiple of 16 bytes.


class LastWritesProblem(NamedTuple):
    """Reads the buffer `index`, which is not empty, and writes `out`, contiguous int64 of the same shape."""

    device: torch.device
    index_element: torch.dtype
    lines: Lines
    destinations: int
