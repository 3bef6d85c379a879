"""What a backend is asked to do, and what it answers with. Nothing here holds a tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

from ._geometry import AddGeometry, Geometry

CHUNK = 8192
"""A sum is a tree within each chunk of this many elements, and left to right across chunks."""

PACK_BYTES = 16
"""The widest load. Problems say how far each buffer is from a multiple of it."""


# These three enums match csrc/common/arguments.h.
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


@dataclass(frozen=True)
class ReduceProblem:
    """At least one result, each over at least one element."""

    device: torch.device
    recipe: Recipe
    geometry: Geometry
    input_misalignment: int
    out_misalignment: int

    @property
    def element_size(self) -> int:
        return self.recipe.element.itemsize

    @property
    def input_bytes(self) -> int:
        return self.geometry.rows * self.geometry.length * self.element_size

    def aligned(self, *counts: int, to: int = PACK_BYTES) -> bool:
        """Whether the input's address, and these counts of elements, are multiples of `to` bytes."""
        return self.input_misalignment % to == 0 and all(n * self.element_size % to == 0 for n in counts)


@dataclass(frozen=True)
class AddProblem:
    device: torch.device
    dtype: torch.dtype
    geometry: AddGeometry
    misalignments: tuple[int, int, int]

    @property
    def in_packs(self) -> bool:
        """Whether every operand moves in aligned packs along the fastest dim, or is broadcast along it."""
        g, per_pack = self.geometry, PACK_BYTES // self.dtype.itemsize
        return (g.flat or g.sizes[0] % per_pack == 0) and all(
            strides[0] == 0 or (strides[0] == 1 and not offset and not any(s % per_pack for s in strides[1:]))
            for strides, offset in zip((g.left, g.right, g.out), self.misalignments, strict=True)
        )


Problem = ReduceProblem | AddProblem


class Native(NamedTuple):
    """Launches for C++ to make: the address of a Launcher (csrc/bindings/launcher.h), and its plans."""

    launcher: int
    plans: tuple[bytes, ...]
    scratch_bytes: int = 0


class Kernel(NamedTuple):
    """`run(input, out)` or `run(left, right, out)` uses only the tensors' addresses and storage."""

    name: str
    run: Callable[..., None]
    native: Native | None = None
