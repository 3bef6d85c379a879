"""Schedules the general CUDA kernels for a reduced dim that is not the fastest in memory.

The input is pictured as `outer` matrices of `length` rows by `inner` columns, and each column is reduced to
one result. (`geometry.rows` counts the results, and so the columns.) A thread takes a few columns, and walks
down them in global memory. A block has `across` threads side by side and `down` threads above one another,
and each thread takes `depth` rows of the matrix, in batches of loads.

So a block takes `down * depth` elements of a column, which is a *split*. If a column has several splits, a
second launch, the *fold*, combines their totals. An *ordered* reduction, which is a float sum or product, is
added as one binary tree per *chunk* of 8192 elements. A *wave* is as many blocks as the GPU runs at once.

A problem's *recipe* gives its dtypes and its arithmetic, and its *geometry* is its layout (../problem.py).

The kernels are columns.cuh and scalar_columns.cuh in csrc/cuda/reduce/.
"""

from __future__ import annotations

from enum import Enum

from torch_reduce_ops._backends.cuda.launch import small_divisor
from torch_reduce_ops._backends.gpu import MAX_THREADS, WARP, DeviceInfo, accumulator_bytes, divisor
from torch_reduce_ops._core.geometry import (
    VECTOR_BYTES,
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import shortest_split
from . import tuning
from .params import ColumnsParams, ColumnThreads, ReduceKernel
from .schedule import Schedule, enough_blocks, even_share

# These must match the kernels as they are compiled.
SHORT_COLUMN = 4  # Columns up to this length have kernels of their own.
BATCH_ROWS = 8  # The rows that a thread loads at once. Loads.SHIFTED takes half as many.
# The most batches per thread in an ordered reduction.
MOST_ORDERED_BATCHES = 8
_LONGEST_SPLIT = 1 << 30  # The kernels count a split's elements in 32 bits.

_CACHE_LINE_BYTES = 128


class Loads(Enum):
    """How a thread loads its columns. Each value is the pair of kernels for (long, short) columns."""

    ALIGNED = ReduceKernel.COLUMNS, ReduceKernel.SHORT_COLUMNS  # One vector.
    SHIFTED = ReduceKernel.COLUMNS_SHIFTED, ReduceKernel.SHORT_COLUMNS_SHIFTED  # Two vectors and a shift.
    SCALAR = ReduceKernel.COLUMNS_SCALAR, ReduceKernel.SHORT_COLUMNS_SCALAR  # Single elements.


def loads_for(problem: ReduceProblem) -> Loads:
    """Returns the fastest loads that the problem's layout allows."""
    geometry, recipe, element_bytes = problem.geometry, problem.recipe, problem.element_size
    if geometry.inner_stride != 1 or geometry.inner * element_bytes < VECTOR_BYTES:
        return Loads.SCALAR
    if problem.aligned(geometry.inner, geometry.reduce_stride, geometry.outer_stride):
        return Loads.ALIGNED
    # Shifting pays in two cases: for bytes that can be combined while they are packed in words, and for
    # two-byte columns that one thread reduces alone, whose results it stores as vectors.
    if element_bytes == 1:
        return Loads.SCALAR if recipe.arithmetic or recipe.indexed else Loads.SHIFTED
    one_thread_down = geometry.outer == 1 and geometry.length <= tuning.COLUMN_DEPTH
    return Loads.SHIFTED if one_thread_down and element_bytes == recipe.result.itemsize == 2 else Loads.SCALAR


class _Tiler:
    """Chooses how many threads of a block go across the columns, how many go down, and how deep."""

    def __init__(self, problem: ReduceProblem, gpu: DeviceInfo, loads: Loads) -> None:
        geometry = problem.geometry
        self.problem, self.gpu, self.loads = problem, gpu, loads
        self.length, self.ordered = geometry.length, problem.recipe.ordered
        self.batch_rows = BATCH_ROWS // 2 if loads is Loads.SHIFTED else BATCH_ROWS
        # `width` is the columns that a thread takes, and `all_across` the threads that cover all columns.
        if loads is Loads.SCALAR:
            self.width = (4 if problem.element_size < 8 else 2) * (2 if self.length <= SHORT_COLUMN else 1)
            self.all_across = ceil_div(geometry.rows, self.width)
        else:
            self.width = VECTOR_BYTES // problem.element_size
            self.all_across = geometry.outer * ceil_div(geometry.inner, self.width)  # No vector spans outers.
        fewest = (
            tuning.FEWEST_SCALAR_THREADS_ACROSS if loads is Loads.SCALAR else tuning.FEWEST_THREADS_ACROSS
        )
        self.fewest_across = min(fewest, next_power_of_two(self.all_across))
        thread_bytes = self.width * accumulator_bytes(problem.recipe)
        self.most_threads = min(
            MAX_THREADS, previous_power_of_two(tuning.COLUMN_SHARED_BYTES // thread_bytes)
        )
        # `wave_threads` is the number of threads that the GPU runs at once.
        many_registers = thread_bytes > tuning.WIDE_ACCUMULATOR_BYTES or problem.recipe.indexed
        self.wave_threads = gpu.multiprocessors * tuning.RESIDENT_THREADS // (2 if many_registers else 1)

    def tile(self) -> ColumnThreads:
        if self.length <= SHORT_COLUMN:
            return ColumnThreads(small_divisor(tuning.SMALL_BLOCK_THREADS), 1, self.length)
        return self._in_one_wave() or self._unsplit() or self._in_splits()

    def _fill_block(self, down: int, depth: int, threads: int) -> ColumnThreads:
        """Puts as many threads across as fit a block of `threads`, and shares the work out evenly."""
        across = max(1, min(threads, self.most_threads) // down // self.fewest_across) * self.fewest_across
        if self.all_across < tuning.EVEN_BLOCKS * across:
            across = even_share(self.all_across, across)
        if not self.ordered:
            splits = ceil_div(self.length, down * depth)
            depth = round_up(ceil_div(self.length, down * splits), self.batch_rows)
        return ColumnThreads(small_divisor(across), down, depth)

    def _in_one_wave(self) -> ColumnThreads | None:
        """Tries deep blocks that all run at once, so that no last wave leaves most of the GPU idle."""
        element_bytes, per_column = self.problem.element_size, self.wave_threads // self.all_across
        if self.ordered or per_column == 0 or self.length <= tuning.ONE_WAVE_LENGTH:
            return None
        if self.loads is Loads.ALIGNED and element_bytes == 1 and per_column <= tuning.BYTE_THREADS_DOWN:
            per_column = 1
        is_split = per_column >= 2 * tuning.SMALL_BLOCK_THREADS // self.fewest_across
        threads = self.most_threads if is_split or self.loads is Loads.SCALAR else tuning.SMALL_BLOCK_THREADS
        down = min(per_column, threads // self.fewest_across)
        depth = ceil_div(self.length, per_column // down * down)
        # A second launch pays only where a block's own reduction is expensive.
        is_expensive = self.problem.recipe.indexed and element_bytes <= 2
        fold_pays = is_expensive and down * depth >= shortest_split(self.problem)
        if depth < tuning.COLUMN_DEPTH or (is_split and not fold_pays) or down * depth > _LONGEST_SPLIT:
            return None
        return self._fill_block(down, depth, threads)

    def _unsplit(self) -> ColumnThreads | None:
        """Tries giving a block whole columns, so that no fold is needed.

        Such columns have at most two chunks. For two chunks, a tree is the same as adding from left to right.
        """
        length, element_bytes = self.length, self.problem.element_size
        most_down, deepest = self.most_threads // self.fewest_across, self.batch_rows * MOST_ORDERED_BATCHES
        if length > most_down * deepest:
            return None
        depth = tuning.COLUMN_DEPTH
        if self.loads is Loads.SCALAR:
            depth = max(self.batch_rows, tuning.COLUMN_DEPTH // element_bytes)
        elif self.loads is Loads.ALIGNED and self.problem.geometry.inner * element_bytes < _CACHE_LINE_BYTES:
            depth = self.batch_rows
        # Halve the depth while half of it would be unused, or half of the GPU idle. Then double it until the
        # threads down a column fit a block.
        while depth > self.batch_rows and (
            depth >= 2 * length or 2 * self.all_across * ceil_div(length, depth) < self.wave_threads
        ):
            depth //= 2
        while depth < deepest and ceil_div(length, depth) > most_down // 2:
            depth *= 2
        down = ceil_div(length, depth)
        threads = tuning.SMALL_BLOCK_THREADS if down <= tuning.SMALL_BLOCK_THREADS_DOWN else MAX_THREADS
        tile = self._fill_block(down, depth, threads)
        # A few deep blocks would take longer than many shallow ones and a fold.
        few_blocks = ceil_div(self.all_across, tile.across.value) < self.gpu.multiprocessors
        is_deep = depth > tuning.COLUMN_DEPTH and length > shortest_split(self.problem)
        return None if few_blocks and is_deep else tile

    def _in_splits(self) -> ColumnThreads:
        """Gives a block one split of its columns, which is at most a chunk if the order matters."""
        across, depth = 2 * self.fewest_across, tuning.COLUMN_DEPTH
        if self.loads is Loads.SCALAR and self.problem.element_size == 4:
            across, depth = across // 2, depth // 2  # Less work per block evens out the last wave.
        across = min(across, next_power_of_two(self.all_across))
        down = self.most_threads // across
        blocks = ceil_div(self.all_across, across) * ceil_div(self.length, down * depth)
        if blocks < enough_blocks(self.gpu) // 2:
            depth //= 2
        depth = max(depth, shortest_split(self.problem) // down)
        return self._fill_block(down, min(depth, CHUNK // down) if self.ordered else depth, MAX_THREADS)


def columns(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    """Schedules any columns, with the fastest loads that their layout allows."""
    geometry, loads = problem.geometry, loads_for(problem)
    tiler = _Tiler(problem, gpu, loads)
    tile = tiler.tile()
    across, (long_kernel, short_kernel) = tile.across.value, loads.value
    # Where each load covers only part of a cache line of a dense input, another will soon want the rest.
    is_dense = geometry.span <= tuning.DENSE_SPAN * geometry.rows * geometry.length
    prefetches = is_dense and geometry.inner * problem.element_size < _CACHE_LINE_BYTES
    vector_params = ColumnsParams(tile, divisor(ceil_div(geometry.inner, tiler.width)), prefetches)
    return Schedule(
        kernel=short_kernel if geometry.length <= SHORT_COLUMN else long_kernel,
        block=(round_up(across * tile.down, WARP),),
        # `| 1` makes the pitch of the accumulators odd, which avoids bank conflicts.
        shared_bytes=(across * tiler.width | 1) * tile.down * accumulator_bytes(problem.recipe),
        split_length=tile.down * tile.rows_per_thread,
        groups=ceil_div(tiler.all_across, across),
        params=tile if loads is Loads.SCALAR else vector_params,
    )
