"""The fixed order, and a reduction as three steps that every backend implements."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch

CHUNK = 8192
"""A sum is a tree within each chunk of this many elements, and left to right across chunks."""


class Lift(IntEnum):
    SAME = 0
    DROP_NAN = 1
    ABS = 2
    SQUARE = 3
    NONZERO = 4


class Combine(IntEnum):
    ADD = 0
    MULTIPLY = 1
    MAX = 2
    MIN = 3
    OR = 4
    AND = 5
    XOR = 6
    ARGMAX = 7
    ARGMIN = 8


class Finish(IntEnum):
    NONE = 0
    DIVIDE_BY_LENGTH = 1
    SQUARE_ROOT = 2


class Recipe(NamedTuple):
    """Lift each element, combine them, finish the total. Both dtypes are floats or plain integers."""

    element: torch.dtype
    result: torch.dtype
    lift: Lift
    combine: Combine
    finish: Finish

    @property
    def arithmetic(self) -> bool:
        return self.combine in (Combine.ADD, Combine.MULTIPLY)

    @property
    def ordered(self) -> bool:
        return self.arithmetic and self.element.is_floating_point

    @property
    def indexed(self) -> bool:
        return self.combine in (Combine.ARGMAX, Combine.ARGMIN)

    @property
    def accumulator(self) -> torch.dtype:
        """The dtype of a partial result on a GPU; for an indexed recipe, of its value."""
        source = self.element if self.indexed else self.result
        if source.is_floating_point:
            return torch.float64 if source == torch.float64 else torch.float32
        return torch.int64 if source == torch.int64 else torch.int32

    @property
    def identity(self) -> float:
        if self.combine in (Combine.ADD, Combine.OR, Combine.XOR):
            return 0
        if self.combine is Combine.MULTIPLY:
            return 1
        if self.combine is Combine.AND:
            return 1 if self.lift is Lift.NONZERO else 255 if self.element == torch.uint8 else -1
        greatest = self.combine in (Combine.MAX, Combine.ARGMAX)
        if self.element.is_floating_point:
            return 0 if self.lift is Lift.ABS else float("-inf" if greatest else "inf")
        return torch.iinfo(self.element).min if greatest else torch.iinfo(self.element).max
