"""Schedules columns that threads walk down in global memory."""

from __future__ import annotations

from enum import Enum

from torch_reduce_ops._backends.cuda import tuning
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
from .params import ColumnsParams, ColumnThreads, ReduceKernel
from .schedule import SHORT_COLUMN, Schedule, enough_blocks

# As the kernels are compiled.
_BATCH = 8  # Half as many rows where each takes two loads.
_MOST_ORDERED_BATCHES = 8
_LONGEST_SPLIT = 1 << 30  # The kernels count its elements in 32 bits.
_CACHE_LINE_BYTES = 128


class Loads(Enum):
    """Each has a kernel for long columns, and one for short."""

    ALIGNED = ReduceKernel.COLUMNS, ReduceKernel.SHORT_COLUMNS
    SHIFTED = ReduceKernel.COLUMNS_SHIFTED, ReduceKernel.SHORT_COLUMNS_SHIFTED
    SCALAR = ReduceKernel.COLUMNS_SCALAR, ReduceKernel.SHORT_COLUMNS_SCALAR


def _columns_per_thread(problem: ReduceProblem, loads: Loads) -> int:
    if loads is not Loads.SCALAR:
        return VECTOR_BYTES // problem.element_size
    return (4 if problem.element_size < 8 else 2) * (2 if problem.geometry.length <= SHORT_COLUMN else 1)


def _threads_across(problem: ReduceProblem, loads: Loads) -> int:
    """That cover all the columns. A vector stays within an outer."""
    g, width = problem.geometry, _columns_per_thread(problem, loads)
    return ceil_div(g.rows, width) if loads is Loads.SCALAR else g.outer * ceil_div(g.inner, width)


class _Tiler:
    """Chooses how many threads of a block go across the columns, how many down, and how deep."""

    def __init__(self, problem: ReduceProblem, gpu: DeviceInfo, loads: Loads) -> None:
        self.problem, self.gpu, self.loads = problem, gpu, loads
        self.length, self.ordered = problem.geometry.length, problem.recipe.ordered
        self.all_across = _threads_across(problem, loads)
        self.batch = _BATCH // 2 if loads is Loads.SHIFTED else _BATCH
        self.deepest = self.batch * _MOST_ORDERED_BATCHES
        self.narrowest = min(
            tuning.NARROWEST_SCALARS if loads is Loads.SCALAR else tuning.NARROWEST_VECTORS,
            next_power_of_two(self.all_across),
        )
        thread_bytes = _columns_per_thread(problem, loads) * accumulator_bytes(problem.recipe)
        self.most_threads = min(
            MAX_THREADS, previous_power_of_two(tuning.COLUMN_SHARED_BYTES // thread_bytes)
        )
        wide = thread_bytes > tuning.WIDE_ACCUMULATOR_BYTES or problem.recipe.indexed
        self.wave = gpu.multiprocessors * tuning.RESIDENT_THREADS // (2 if wide else 1)

    def _tile(self, down: int, depth: int, threads: int) -> ColumnThreads:
        across = max(1, min(threads, self.most_threads) // down // self.narrowest) * self.narrowest
        if self.all_across < tuning.EVEN_BLOCKS * across:
            across = ceil_div(self.all_across, ceil_div(self.all_across, across))
        if not self.ordered:
            splits = ceil_div(self.length, down * depth)
            depth = round_up(ceil_div(self.length, down * splits), self.batch)
        return ColumnThreads(small_divisor(across), down, depth)

    def _in_one_wave(self) -> ColumnThreads | None:
        """If every block runs at once, each may be deep without leaving a tail."""
        per_column = self.wave // self.all_across
        if self.ordered or not per_column or self.length <= tuning.ONE_WAVE_LENGTH:
            return None
        if (
            self.loads is Loads.ALIGNED
            and self.problem.element_size == 1
            and per_column <= tuning.BYTE_THREADS_DOWN
        ):
            per_column = 1
        is_split = per_column >= 2 * tuning.SMALL_BLOCK // self.narrowest
        threads = self.most_threads if is_split or self.loads is Loads.SCALAR else tuning.SMALL_BLOCK
        down = min(per_column, threads // self.narrowest)
        depth = ceil_div(self.length, per_column // down * down)
        # A second launch pays only where a block's own reduction is expensive.
        expensive = self.problem.recipe.indexed and self.problem.element_size <= 2
        if depth < tuning.COLUMN_DEPTH or (
            is_split and not (expensive and down * depth >= shortest_split(self.problem))
        ):
            return None
        return self._tile(down, depth, threads) if down * depth <= _LONGEST_SPLIT else None

    def _whole(self) -> ColumnThreads | None:
        """A block takes whole columns. They have at most two chunks, whose tree is also their fold."""
        g, size = self.problem.geometry, self.problem.element_size
        most_down = self.most_threads // self.narrowest
        if self.length > most_down * self.deepest:
            return None
        depth = tuning.COLUMN_DEPTH
        if self.loads is Loads.SCALAR:
            depth = max(self.batch, tuning.COLUMN_DEPTH // size)
        elif self.loads is Loads.ALIGNED and g.inner * size < _CACHE_LINE_BYTES:
            depth = self.batch
        while depth > self.batch and (
            depth >= 2 * self.length or 2 * self.all_across * ceil_div(self.length, depth) < self.wave
        ):
            depth //= 2
        while depth < self.deepest and ceil_div(self.length, depth) > most_down // 2:
            depth *= 2
        down = ceil_div(self.length, depth)
        tile = self._tile(
            down, depth, tuning.SMALL_BLOCK if down <= tuning.SMALL_BLOCK_THREADS_DOWN else MAX_THREADS
        )
        # A few deep blocks would take longer than many shallow ones and a fold.
        few = ceil_div(self.all_across, tile.across.value) < self.gpu.multiprocessors
        return (
            None
            if few and depth > tuning.COLUMN_DEPTH and self.length > shortest_split(self.problem)
            else tile
        )

    def _in_splits(self) -> ColumnThreads:
        across, depth = 2 * self.narrowest, tuning.COLUMN_DEPTH
        if self.loads is Loads.SCALAR and self.problem.element_size == 4:
            across, depth = across // 2, depth // 2  # Smaller tasks even out the last wave.
        across = min(across, next_power_of_two(self.all_across))
        down = self.most_threads // across
        if (
            ceil_div(self.all_across, across) * ceil_div(self.length, down * depth)
            < enough_blocks(self.gpu) // 2
        ):
            depth //= 2
        depth = max(depth, shortest_split(self.problem) // down)
        return self._tile(down, min(depth, CHUNK // down) if self.ordered else depth, MAX_THREADS)

    def tile(self) -> ColumnThreads:
        if self.length <= SHORT_COLUMN:
            return ColumnThreads(small_divisor(tuning.SMALL_BLOCK), 1, self.length)
        return self._in_one_wave() or self._whole() or self._in_splits()


def schedule_walked_columns(problem: ReduceProblem, gpu: DeviceInfo, loads: Loads) -> Schedule:
    g, width = problem.geometry, _columns_per_thread(problem, loads)
    threads = _Tiler(problem, gpu, loads).tile()
    across, down = threads.across.value, threads.down
    narrow = (
        g.inner * problem.element_size < _CACHE_LINE_BYTES and g.span <= tuning.DENSE_SPAN * g.rows * g.length
    )
    return Schedule(
        loads.value[g.length <= SHORT_COLUMN],
        (round_up(across * down, WARP),),
        (across * width | 1) * down * accumulator_bytes(problem.recipe),
        down * threads.rows_each,
        ceil_div(_threads_across(problem, loads), across),
        threads
        if loads is Loads.SCALAR
        else ColumnsParams(threads, divisor(ceil_div(g.inner, width)), narrow),
    )
