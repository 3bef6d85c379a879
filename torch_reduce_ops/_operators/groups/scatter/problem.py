"""A scatter as its kernels see it. The twins of csrc/cpu/scatter/params.h."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.recipe import Combine


class Axis(NamedTuple):
    """One or more merged dims. Strides count elements."""

    size: int = 1
    index_stride: int = 0
    values_stride: int = 0
    target_stride: int = 0


class Scatter(NamedTuple):
    """The dim that is scattered along is `entries` in the index and the values, and `places` in the target.

    The other dims are of two sorts. Each of the `lines` has an index of its own. The `slices` share theirs,
    as the columns do when whole rows are added to a table.
    """

    element: torch.dtype
    index_element: torch.dtype
    combine: Combine  # ADD or MULTIPLY.
    averages: bool
    include_self: bool
    wraps: bool  # Whether a negative index counts from the end.
    scale: float  # Each value is multiplied by this first.
    places: int
    entries: Axis  # Its `target_stride` is that from one place to the next.
    outer_lines: Axis
    inner_lines: Axis
    outer_slices: Axis
    inner_slices: Axis

    @property
    def line_count(self) -> int:
        return self.outer_lines.size * self.inner_lines.size

    def view(self, tensor: Tensor, strides: str) -> Tensor:
        """As (lines, lines, entries or places, slices, slices). `strides` names a field of Axis."""
        axes = self.outer_lines, self.inner_lines, self.entries, self.outer_slices, self.inner_slices
        sizes = [each.size for each in axes]
        if strides == "target_stride":
            sizes[2] = self.places
        return tensor.detach().as_strided(sizes, [getattr(each, strides) for each in axes])


class ScatterProblem(NamedTuple):
    """A kernel takes the target, the index and the values, which all have at least one element."""

    device: torch.device
    scatter: Scatter
    aligned: bool  # Whether the target and the values both start at a whole vector.


class LastWritesProblem(NamedTuple):
    """A kernel takes the index, which is not empty, and a contiguous int64 result of its shape."""

    device: torch.device
    index_element: torch.dtype
    lines: Lines
    places: int


def check_index(scatter: Scatter, index: Tensor) -> None:
    """It reads the values, so on a GPU it waits."""
    lowest, highest = map(int, torch.aminmax(scatter.view(index, "index_stride")[..., 0, 0]))
    if lowest < -scatter.places * scatter.wraps or highest >= scatter.places:
        wrong = highest if highest >= scatter.places else lowest
        raise IndexError(f"index {wrong} is out of bounds for a dimension of size {scatter.places}")
