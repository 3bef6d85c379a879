"""A tensor as lines along one dim."""

from __future__ import annotations

from typing import NamedTuple

from .geometry import VECTOR_BYTES, collapse
from .operand import Operand

_NARROWEST_ROW = 8


class Lines(NamedTuple):
    """One line for each (outer, inner). A row is what lies at one place of all the lines of an `outer`."""

    outer: int
    length: int
    inner: int
    outer_stride: int
    stride: int
    inner_stride: int

    @staticmethod
    def of(operand: Operand, dim: int) -> Lines | None:
        """None if the dims on either side do not merge."""
        strides = [0] * len(operand.shape) if 0 in operand.shape else operand.strides
        dims = [*zip(operand.shape, strides, strict=True)] or [(1, 1)]
        before, after = collapse(dims[:dim]) or [(1, 0)], collapse(dims[dim + 1 :]) or [(1, 0)]
        if len(before) > 1 or len(after) > 1:
            return None
        return Lines(before[0][0], dims[dim][0], after[0][0], before[0][1], dims[dim][1], after[0][1])

    @property
    def wide(self) -> bool:
        """Whether vectors should lie across the lines, not along them."""
        return self.inner >= _NARROWEST_ROW and self.inner_stride == 1

    def vector(self, itemsize: int, misalignment: int) -> int:
        """The elements that one load may take, the way that vectors lie."""
        count, steps = (
            VECTOR_BYTES // itemsize,
            (self.inner, self.stride) if self.wide else (self.length, self.inner_stride),
        )
        whole = not misalignment and not any(each % count for each in (*steps, self.outer_stride))
        return count if whole and (self.wide or self.stride == 1) else 1
