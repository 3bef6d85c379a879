"""The parameters of CuTe's reduction kernels, which the planner fills in and the kernels read.

Each kernel has a *variant*, a named tuple of its compile-time parameters. All take ReduceArguments at run
time.

A *recipe* gives the reduction's dtypes and arithmetic. It is *ordered* for a float sum or product, which is
added as one binary tree per *chunk* of 8192 elements. A *row* is the elements that are reduced to one result,
and is indexed by two kept dims, (outer, inner). A long row is cut into *splits*, whose totals, the
*partials*, are combined by the *fold* kernel.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from torch_reduce_ops._backends.cute.launch import Int
from torch_reduce_ops._backends.gpu import Divisor
from torch_reduce_ops._core.recipe import Recipe

from . import tuning

VECTORS_PER_LANE = 4
"""The 16-byte vectors that each lane of the kernel for long rows loads at once."""

STACK_LEVELS = 3
"""In an ordered reduction, a thread takes at most 2^STACK_LEVELS batches of a column."""


class Access(IntEnum):
    """How a vector, which is 16 bytes of the input, is loaded."""

    ALIGNED = 0
    HALVES = 1  # By two aligned loads of 8 bytes.
    SHIFTED = 2  # By two aligned loads of 16 bytes, and a funnel shift.
    ELEMENTS = 3  # By one load for each element.


class Store(IntEnum):
    """What the kernel for columns writes: partials for a fold, or else results by vectors or one by one."""

    PARTIALS = 0
    VECTORS = 1
    ELEMENTS = 2


class TinyRows(NamedTuple):
    recipe: Recipe
    load_bytes: int
    loads_per_row: int
    rows_per_thread: int


class ShortRows(NamedTuple):
    recipe: Recipe
    access: Access
    rows_per_group: int


class LongRows(NamedTuple):
    recipe: Recipe
    access: Access
    in_runs: bool  # Whether a row is made of several contiguous runs.
    one_round: bool  # Whether each group of lanes takes only one tile, and so needs no loop.


class Columns(NamedTuple):
    recipe: Recipe
    access: Access
    store: Store
    batch_rows: int  # The loads down a column that a thread has in flight.
    one_batch: bool  # Whether a thread takes only one such batch, and so needs no loop.
    narrow: bool  # Whether the columns together are narrower than a cache line.


class Fold(NamedTuple):
    recipe: Recipe

    @property
    def loads(self) -> int:
        """The partials that a thread has in flight."""
        return tuning.ORDERED_FOLD_LOADS if self.recipe.ordered else tuning.FOLD_LOADS


Variant = TinyRows | ShortRows | LongRows | Columns | Fold


class ReduceArguments(NamedTuple):
    """A problem's Geometry (../problem.py), its splits (../splits.py), and how blocks are numbered."""

    rows: Int
    outer: Int
    inner: Divisor
    length: Int
    outer_stride_bytes: Int
    inner_stride_bytes: Int
    reduce_stride_bytes: Int
    out_outer_stride: Int
    out_inner_stride: Int
    run_length: Divisor
    run_stride_bytes: Int
    span_bytes: Int
    split_length: Int
    splits: Int
    splits_per_chunk: Int
    first_split: Int  # This launch covers `phase_splits` of each row's splits, from this one on.
    phase_splits: Divisor
    per_outer: Divisor  # For each outer index: the blocks of short rows, or the vectors of columns.
    blocks_per_split: Divisor
