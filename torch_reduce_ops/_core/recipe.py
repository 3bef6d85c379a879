"""Describes a reduction as a recipe: three steps that every backend implements.

A kernel lifts each element to an accumulator, combines accumulators two at a time, and finishes the total. A
2-norm, for example, is SQUARE, ADD and SQUARE_ROOT. The enums' values match csrc/common/recipe.h.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch

CHUNK = 8192
"""The number of elements in a chunk of the *fixed order*, in which this package adds floats (docs/order.md).

The elements of one sum are cut into chunks. Each chunk is summed as a binary tree of neighbouring pairs, and
the chunks' sums are added from left to right.
"""


class Lift(IntEnum):
    """What is done to each element before it is combined."""

    SAME = 0
    DROP_NAN = 1  # A NaN becomes 0.
    ABS = 2
    SQUARE = 3
    NONZERO = 4  # An element becomes its truth value, 0 or 1.


class Combine(IntEnum):
    """How two accumulators become one."""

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
    """What is done to a row's total before it is rounded to the result's dtype."""

    NONE = 0
    DIVIDE_BY_LENGTH = 1
    SQUARE_ROOT = 2


class Recipe(NamedTuple):
    """A reduction's three steps, with the dtypes that its kernel reads and writes.

    Both dtypes are floats or plain integers. A kernel sees a bool as a uint8, for example.
    """

    element: torch.dtype
    result: torch.dtype
    lift: Lift
    combine: Combine
    finish: Finish

    @property
    def arithmetic(self) -> bool:
        """Whether it is a sum or a product."""
        return self.combine in (Combine.ADD, Combine.MULTIPLY)

    @property
    def ordered(self) -> bool:
        """Whether the bits depend on the order of combining, so that a kernel must use the fixed order."""
        return self.arithmetic and self.element.is_floating_point

    @property
    def indexed(self) -> bool:
        """Whether an accumulator holds an element's index beside its value."""
        return self.combine in (Combine.ARGMAX, Combine.ARGMIN)

    @property
    def accumulator(self) -> torch.dtype:
        """The dtype of a partial result on a GPU. For an indexed recipe, it is the dtype of the value."""
        source = self.element if self.indexed else self.result
        if source.is_floating_point:
            return torch.float64 if source == torch.float64 else torch.float32
        return torch.int64 if source == torch.int64 else torch.int32

    @property
    def identity(self) -> float:
        """The accumulator that changes nothing when it is combined with another."""
        if self.combine in (Combine.ADD, Combine.OR, Combine.XOR):
            return 0
        if self.combine is Combine.MULTIPLY or (self.combine is Combine.AND and self.lift is Lift.NONZERO):
            return 1
        if self.combine is Combine.AND:
            return 255 if self.element == torch.uint8 else -1  # Every bit is set.
        is_maximum = self.combine in (Combine.MAX, Combine.ARGMAX)
        if self.element.is_floating_point:
            return 0 if self.lift is Lift.ABS else float("-inf" if is_maximum else "inf")
        return torch.iinfo(self.element).min if is_maximum else torch.iinfo(self.element).max
