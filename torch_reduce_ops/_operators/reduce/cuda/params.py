"""The parameters of the CUDA reduction kernels, as Python packs them.

Each class mirrors the struct or enum of its name in csrc/cuda/reduce/params.h, which says what every field
means. Fields are packed by position, and tests/backends/test_structs.py checks that the two sides agree.

In the names, a *row* is the elements that are reduced to one result, and a *run* is a contiguous part of it.
A *split* is the part of a long row that one block takes, and a *fold* combines the splits' totals. A *chunk*
is 8192 elements that are added as one binary tree, and a *subtree* is a node of that tree. An *outer* is all
rows with the same index in the slower of the two kept dims. To *stage* data is to copy it to shared memory.
"""

from __future__ import annotations

from enum import IntEnum, auto
from typing import NamedTuple

from torch_reduce_ops._backends.cuda.launch import LaunchConfig, Pdl, SmallDivisor, small_divisor
from torch_reduce_ops._backends.gpu import Divisor
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.recipe import Recipe

from ..problem import Geometry, View

_mirrored = mirrors("cuda/reduce/params.h")


class ReduceKernel(IntEnum):
    TINY_ROWS = 0
    SHORT_ROWS = auto()
    FEW_ROWS = auto()
    LONG_ROWS = auto()
    CLUSTER_ROWS = auto()
    SHIFTED_ROWS = auto()
    ROWS_IN_RUNS = auto()
    COLUMNS = auto()
    SHORT_COLUMNS = auto()
    COLUMNS_SHIFTED = auto()
    SHORT_COLUMNS_SHIFTED = auto()
    COLUMNS_SCALAR = auto()
    SHORT_COLUMNS_SCALAR = auto()
    NARROW_COLUMNS = auto()
    SHORT_NARROW_COLUMNS = auto()
    STAGED_COLUMNS = auto()
    STRIDED_ALONG = auto()
    STRIDED_ACROSS = auto()
    STRIDED_TRANSPOSED = auto()
    FOLD = auto()
    CONCURRENT_FOLD = auto()
    FOLD_REST = auto()


class Splits(NamedTuple):
    """How rows are cut into splits, and how the blocks that take them are numbered."""

    length: int
    count: int  # type: ignore[assignment]
    padded_row_length: int
    rows_first: bool
    fast_count: Divisor


@_mirrored
class ReduceParams(NamedTuple):
    """The parameters that every kernel gets. A kernel's own struct, if it has one, follows them."""

    kernel: ReduceKernel
    config: LaunchConfig
    stores_plainly: bool
    recipe: Recipe
    geometry: Geometry
    rows: int
    outer_jump: int
    out_outer_jump: int
    span_bytes: int
    evict_first: bool
    splits: Splits
    inner: Divisor


@_mirrored
class LauncherParams(NamedTuple):
    common: ReduceParams
    multiprocessors: int


@_mirrored
class TinyRowsParams(NamedTuple):
    rows_per_block: int


@_mirrored
class FewRowsParams(NamedTuple):
    length: int
    stride_bytes: int
    recipe: Recipe


class Slices(NamedTuple):
    """How a block cuts its rows into slices of 32 bytes, each of which one thread reduces."""

    rows_per_block: int
    per_row: SmallDivisor
    per_subtree: int


@_mirrored
class ShiftedRowsParams(NamedTuple):
    slices: Slices
    padded_run_length: Divisor
    tail_mask: tuple[int, ...]


class Staging(NamedTuple):
    """How a block copies byte ranges to shared memory. With a `pitch` of 0, there is only one range."""

    bytes: int
    pitch: int = 0
    threads_per_range: SmallDivisor = small_divisor(1)


class ColumnThreads(NamedTuple):
    """A block's threads, laid over a matrix whose columns are reduced: `across` by `down` of them."""

    across: SmallDivisor
    down: int
    rows_per_thread: int


@_mirrored
class ColumnsParams(NamedTuple):
    threads: ColumnThreads
    vectors_per_outer: Divisor
    prefetch_neighbours: bool


@_mirrored
class NarrowColumnsParams(NamedTuple):
    outers_per_block: int
    columns: SmallDivisor
    subtrees_per_column: SmallDivisor
    subtree_length: int


@_mirrored
class StagedColumnsParams(NamedTuple):
    outers_per_block: SmallDivisor
    words_per_strip: SmallDivisor
    strips_per_outer: Divisor
    subtrees_per_tile: int
    subtree_length: int
    stages_results: bool
    staging: Staging


@_mirrored
class FoldParams(NamedTuple):
    splits_per_chunk: int


@_mirrored
class StridedParams(NamedTuple):
    view: View
    recipe: Recipe
    multiprocessors: int
    pdl: Pdl
