"""`Lines`, the layout in which group reductions, scans and scatters see a tensor.

Each of those operators works along one dim. The dims before it are merged into one, and so are the dims after
it. csrc/cpu/lines.h mirrors this file.
"""

from __future__ import annotations

from typing import NamedTuple

from .geometry import VECTOR_BYTES, collapse
from .operand import Operand

_NARROWEST_WIDE_ROW_ELEMENTS = 8


class Lines(NamedTuple):
    """A tensor of shape (outer, length, inner), in which an operator works along the middle dim.

    A *line* is `tensor[o, :, i]`: the elements that are scanned or reduced together. A *row* is `tensor[o,
    position, :]`, which has one element of each of `inner` lines. Strides count elements.

    For example, a contiguous (2, 3, 5, 7) tensor along dim 1 is `Lines(2, 3, 35, 105, 35, 1)`.
    """

    outer: int
    length: int
    inner: int
    outer_stride: int
    stride: int
    inner_stride: int

    @staticmethod
    def of(operand: Operand, dim: int) -> Lines | None:
        """Returns the lines along `dim`, or None if the dims on one side of it do not merge into one.

        `dim` must not be negative. A 0-d tensor counts as one line of one element.
        """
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
        """Whether rows are contiguous and long, so that a vector should take one element of several lines."""
        return self.inner >= _NARROWEST_WIDE_ROW_ELEMENTS and self.inner_stride == 1

    def elements_per_load(self, itemsize: int, aligned: bool) -> int:
        """Returns the elements in a 16-byte load if all such loads are contiguous and aligned, or else 1.

        `aligned` says whether the tensor's first element is at a multiple of 16 bytes.
        """
        if not aligned or not (self.wide or self.stride == 1):
            return 1
        count = VECTOR_BYTES // itemsize
        steps = (self.inner, self.stride) if self.wide else (self.length, self.inner_stride)
        return 1 if any(step % count for step in (*steps, self.outer_stride)) else count
