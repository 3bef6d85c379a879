"""What the plans and the kernels agree on. A variant is compiled; the arguments are not."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from torch_reduce_ops._backends.cute.launch import Int, SignedDivisor
from torch_reduce_ops._core.recipe import Recipe

from . import tuning

VECTORS_PER_LANE = 4
STACK_LEVELS = 3
"""A thread of an ordered reduction takes at most 2^STACK_LEVELS batches of a column."""


class Access(IntEnum):
    """How 16 bytes of the input are loaded."""

    ALIGNED = 0
    HALVES = 1  # Two aligned loads of 8 bytes.
    SHIFTED = 2  # Two aligned loads of 16 bytes, and a funnel shift.
    ELEMENTS = 3


class Store(IntEnum):
    PARTIALS = 0
    VECTORS = 1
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
        return tuning.ORDERED_FOLD_LOADS if self.recipe.ordered else tuning.FOLD_LOADS


Variant = TinyRows | ShortRows | LongRows | Columns | Fold


class ReduceArguments(NamedTuple):
    """Input strides count bytes, and `out`'s count its elements."""

    rows: Int
    outer: Int
    inner: SignedDivisor
    length: Int
    outer_stride_bytes: Int
    inner_stride_bytes: Int
    reduce_stride_bytes: Int
    out_outer_stride: Int
    out_inner_stride: Int
    run_length: SignedDivisor
    run_stride_bytes: Int
    span_bytes: Int
    split_length: Int
    splits: Int
    splits_per_chunk: Int
    first_split: Int
    covered_splits: SignedDivisor
    per_outer: SignedDivisor  # Blocks for tiny and short rows; vectors for columns.
    blocks_per_split: SignedDivisor
