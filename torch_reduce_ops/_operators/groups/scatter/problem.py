"""Describes a scatter to a backend, by its sizes and strides alone.

A scatter combines values into a *target* along one dim. An *entry* is one element of the index, and its
*destination* is the position that it names along that dim. Along the other dims, *lines* each have their own
entries, and *slices* share the same ones. `__init__.py` has examples.
"""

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

    element: torch.dtype  # The dtype of the target and the values.
    index_element: torch.dtype
    combine: Combine  # ADD or MULTIPLY.
    averages: bool  # Whether each total is divided by its number of terms, to give a mean.
    include_self: bool  # Whether a destination's old value is one of its terms, or is overwritten.
    wraps: bool  # Whether a negative index counts from the end.
    scale: float  # Each value is multiplied by this first.
    destinations: int  # The target's size in the dim that is scattered along.
    # The dims of lines are merged into two axes, and so are those of slices, whose `index_stride` is 0.
    outer_lines: Axis
    inner_lines: Axis
    entries: Axis  # One line's entries. Its `target_stride` is the stride between destinations.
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
    """Scatters the buffer `values` into `target`, as `index` directs. None of the three is empty."""

    device: torch.device
    scatter: Scatter
    aligned: bool  # Whether the target and the values both start at a multiple of 16 bytes.


class LastWritesProblem(NamedTuple):
    """Finds, for each entry, the position of the last entry of its line that has the same destination.

    It reads the buffer `index`, which is not empty. It writes `out`, contiguous int64 of the same shape.
    """

    device: torch.device
    index_element: torch.dtype
    lines: Lines  # The index as (outer, length, inner). A line's entries lie along the middle dim.
    destinations: int  # At least 1.
