"""`Lines`, the layout in which groups, scans and scatters see a tensor. csrc/cpu/lines.h mirrors it."""

from __future__ import annotations

from typing import NamedTuple

from .geometry import VECTOR_BYTES, collapse
from .operand import Operand

_NARROWEST_WIDE_ROW_ELEMENTS = 8


class Lines(NamedTuple):
    """A tensor of shape (outer, length, inner), in which an operator works along the middle dim.

    A *line* is `tensor[o, :, i]`, and a *row* is `tensor[o, position, :]`. Strides count elements.
    """

    outer: int
    length: int
    inner: int
    outer_stride: int
    stride: int
    inner_stride: int

    @staticmethod
    def of(operand: Operand, dim: int) -> Lines | None:
        """Returns the lines along `dim`, or None if the dims on one side of it do not merge into one."""
        strides = [0] * len(operand.shape) if 0 in operand.shape else operand.strides
        dims = [*zip(operand.shape, strides, strict=True)] or [(1, 1)]
        before, after = collapse(dims[:dim]) or [(1, 0)], collapse(dims[dim + 1 :]) or [(1, 0)]
        if len(before) > 1 or len(after) > 1:
            return None
        (outer, outer_stride), (length, stride), (inner, inner_stride) = before[0], dims[dim], after[0]
        return Lines(outer, length, inner, outer_stride, stride, inner_stride)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.outer, self.length, self.inner

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.outer_stride, self.stride, self.inner_stride

    @property
    def wide(self) -> bool:
        """Whether rows are contiguous and so long that vectors should lie along them, across the lines."""
        return self.inner >= _NARROWEST_WIDE_ROW_ELEMENTS and self.inner_stride == 1

    def elements_per_load(self, itemsize: int, aligned: bool) -> int:
        """Returns the elements in a vector if every vector is contiguous and aligned, and otherwise 1."""
        if not aligned or not (self.wide or self.stride == 1):
            return 1
        count = VECTOR_BYTES // itemsize
        steps = (self.inner, self.stride) if self.wide else (self.length, self.inner_stride)
        return 1 if any(step % count for step in (*steps, self.outer_stride)) else count
