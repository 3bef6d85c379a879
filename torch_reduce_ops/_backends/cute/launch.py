"""What the plans and the kernels agree on. A variant is compiled; everything else is an argument."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ..._problem import Recipe
from ..gpu import divisor

MAX_THREADS = 256
PACKS_PER_LANE = 4
STACK_LEVELS = 3
"""A thread of an ordered reduction takes at most 2^STACK_LEVELS batches of a column."""

Int = Any
"""An int in a plan, and the DSL's integer in a kernel."""


class Access(IntEnum):
    """How 16 bytes of the input are loaded."""

    ALIGNED = 0
    HALVES = 1  # Two aligned loads of 8 bytes.
    SHIFTED = 2  # Two aligned loads of 16 bytes, and a funnel shift.
    ELEMENTS = 3


class Store(IntEnum):
    PARTIALS = 0
    PACKS = 1
    ELEMENTS = 2


class TinyRows(NamedTuple):
    recipe: Recipe
    unit_bytes: int
    units: int
    rows_per_thread: int


class ShortRows(NamedTuple):
    recipe: Recipe
    access: Access
    rows_per_group: int


class LongRows(NamedTuple):
    recipe: Recipe
    access: Access
    in_runs: bool
    one_round: bool


class Columns(NamedTuple):
    recipe: Recipe
    access: Access
    store: Store
    batch_rows: int
    one_batch: bool
    narrow: bool


class Fold(NamedTuple):
    recipe: Recipe

    @property
    def loads(self) -> int:
        return 16 if self.recipe.ordered else 8


class AddUnits(NamedTuple):
    dtype: torch.dtype
    width: int
    units_per_thread: int
    rank: int
    flat: bool
    broadcast: tuple[bool, bool]


class AddTiles(NamedTuple):
    dtype: torch.dtype
    width: int
    side: int


Variant = TinyRows | ShortRows | LongRows | Columns | Fold | AddUnits | AddTiles


class Divisor(NamedTuple):
    """What `gpu.divisor` gives, with `magic` as the signed number of the same bits."""

    value: Int
    magic: Int
    shift: Int

    @staticmethod
    def of(value: int) -> Divisor:
        _, magic, shift = divisor(value)
        return Divisor(value, signed(magic, 64), shift)


class Shape(NamedTuple):
    blocks: Int
    block_x: Int
    block_y: Int = 1
    block_z: Int = 1
    shared_bytes: Int = 0


class ReduceArguments(NamedTuple):
    """Input strides count bytes, and `out`'s count its elements."""

    rows: Int
    outer: Int
    inner: Divisor
    length: Int
    outer_stride: Int
    inner_stride: Int
    reduce_stride: Int
    out_outer_stride: Int
    out_inner_stride: Int
    run_length: Divisor
    run_stride: Int
    span_bytes: Int
    piece_length: Int
    pieces: Int
    pieces_per_chunk: Int
    first_piece: Int
    covered_pieces: Divisor
    per_outer: Divisor  # Blocks for tiny and short rows; packs for columns.
    blocks_per_piece: Divisor


class AddArguments(NamedTuple):
    """`extents` counts units or tiles along each dim, and `count` is their product."""

    count: Int
    extents: tuple[Divisor, ...]
    sizes: tuple[Int, ...]
    left: tuple[Int, ...]
    right: tuple[Int, ...]
    out: tuple[Int, ...]


class Launch(NamedTuple):
    variant: Variant
    shape: Shape
    arguments: ReduceArguments | AddArguments

    @property
    def numbers(self) -> tuple[int, ...]:
        return _flatten((self.shape, self.arguments))


class Plan(NamedTuple):
    name: str
    launches: list[Launch]
    scratch_bytes: int = 0


def _flatten(value: Any) -> tuple[int, ...]:
    return tuple(n for part in value for n in _flatten(part)) if isinstance(value, tuple) else (value,)


def signed(value: int, bits: int) -> int:
    """The low bits of `value`, as a signed number."""
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half
