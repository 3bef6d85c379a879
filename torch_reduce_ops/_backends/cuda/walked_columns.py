"""Covers columns that threads walk down in global memory."""

from __future__ import annotations

from enum import Enum

from ..._geometry import ceil_div, next_power_of_two, previous_power_of_two, round_up
from ..._problem import CHUNK, PACK_BYTES, ReduceProblem
from ..gpu import WARP, Card, accumulator_bytes, shortest_piece
from . import tuning
from .cover import SHORT_COLUMN, Cover, ReduceKernel, Tile, enough_blocks
from .launch import MAX_THREADS

_MOST_ORDERED_BATCHES = 8
_LONGEST_PIECE = 1 << 30  # The kernels count its elements in 32 bits.
_SMALL_BLOCK = 128
_SHARED_BYTES = 44 * 1024


class Loads(Enum):
    """Each has a kernel for long columns, and one for short."""

    ALIGNED = ReduceKernel.COLUMNS, ReduceKernel.SHORT_COLUMNS
    SHIFTED = ReduceKernel.COLUMNS_SHIFTED, ReduceKernel.SHORT_COLUMNS_SHIFTED
    SCALAR = ReduceKernel.COLUMNS_SCALAR, ReduceKernel.SHORT_COLUMNS_SCALAR


def _columns_per_thread(problem: ReduceProblem, loads: Loads) -> int:
    if loads is not Loads.SCALAR:
        return PACK_BYTES // problem.element_size
    return (4 if problem.element_size < 8 else 2) * (2 if problem.geometry.length <= SHORT_COLUMN else 1)


def _threads_across(problem: ReduceProblem, loads: Loads) -> int:
    """That cover all the columns. A pack stays within an outer."""
    g, width = problem.geometry, _columns_per_thread(problem, loads)
    return ceil_div(g.rows, width) if loads is Loads.SCALAR else g.outer * ceil_div(g.inner, width)


class _Tiler:
    """Chooses how many threads of a block go across the columns, how many down, and how deep."""

    def __init__(self, problem: ReduceProblem, card: Card, loads: Loads) -> None:
        self.problem, self.card, self.loads = problem, card, loads
        self.length, self.ordered = problem.geometry.length, problem.recipe.ordered
        self.all_across = _threads_across(problem, loads)
        self.batch = 4 if loads is Loads.SHIFTED else 8
        self.deepest = self.batch * _MOST_ORDERED_BATCHES
        self.narrowest = min(16 if loads is Loads.SCALAR else 8, next_power_of_two(self.all_across))
        thread_bytes = _columns_per_thread(problem, loads) * accumulator_bytes(problem.recipe)
        self.most_threads = min(MAX_THREADS, previous_power_of_two(_SHARED_BYTES // thread_bytes))
        # Wide accumulators leave registers for fewer threads.
        self.wave = card.multiprocessors * (512 if thread_bytes > 64 or problem.recipe.indexed else 1024)

    def _tile(self, down: int, depth: int, threads: int) -> Tile:
        across = max(1, min(threads, self.most_threads) // down // self.narrowest) * self.narrowest
        if self.all_across < 4 * across:
            across = ceil_div(self.all_across, ceil_div(self.all_across, across))
        if not self.ordered:
            pieces = ceil_div(self.length, down * depth)
            depth = round_up(ceil_div(self.length, down * pieces), self.batch)
        return Tile(across=across, down=down, depth=depth)

    def _in_one_wave(self) -> Tile | None:
        """If every block runs at once, each may be deep without leaving a tail."""
        per_column = self.wave // self.all_across
        if self.ordered or not per_column or self.length <= 4 * tuning.COLUMN_DEPTH:
            return None
        if self.loads is Loads.ALIGNED and self.problem.element_size == 1 and per_column <= 4:
            per_column = 1  # There are loads enough in flight, and the results then leave in packs.
        # Small blocks share the multiprocessors evenly.
        splits = per_column >= 2 * _SMALL_BLOCK // self.narrowest
        threads = self.most_threads if splits or self.loads is Loads.SCALAR else _SMALL_BLOCK
        down = min(per_column, threads // self.narrowest)
        depth = ceil_div(self.length, per_column // down * down)
        # Only narrow elements with an index have a block's end dear enough to split for.
        dear = self.problem.recipe.indexed and self.problem.element_size <= 2
        if depth < tuning.COLUMN_DEPTH or (
            splits and not (dear and down * depth >= shortest_piece(self.problem))
        ):
            return None
        return self._tile(down, depth, threads) if down * depth <= _LONGEST_PIECE else None

    def _whole(self) -> Tile | None:
        """At most two chunks, for which the tree is the fold."""
        g, size = self.problem.geometry, self.problem.element_size
        most_down = self.most_threads // self.narrowest
        if self.length > most_down * self.deepest:
            return None
        depth = tuning.COLUMN_DEPTH
        if self.loads is Loads.SCALAR:
            depth = max(self.batch, tuning.COLUMN_DEPTH // size)
        elif self.loads is Loads.ALIGNED and g.inner * size < 128:
            depth = self.batch
        while depth > self.batch and (
            depth >= 2 * self.length or 2 * self.all_across * ceil_div(self.length, depth) < self.wave
        ):
            depth //= 2
        while depth < self.deepest and ceil_div(self.length, depth) > most_down // 2:
            depth *= 2
        down = ceil_div(self.length, depth)
        tile = self._tile(down, depth, _SMALL_BLOCK if down <= 4 else MAX_THREADS)
        # A few deep blocks would take longer than many shallow ones and a fold.
        few = ceil_div(self.all_across, tile.across) < self.card.multiprocessors
        return (
            None
            if few and depth > tuning.COLUMN_DEPTH and self.length > shortest_piece(self.problem)
            else tile
        )

    def _in_pieces(self) -> Tile:
        across, depth = 2 * self.narrowest, tuning.COLUMN_DEPTH
        if self.loads is Loads.ALIGNED and self.ordered and self.all_across < MAX_THREADS:
            across //= 2  # Few columns are long ones, and longer pieces leave their fold less to do.
        elif self.loads is Loads.SCALAR and self.problem.element_size == 4:
            across, depth = across // 2, depth // 2
        elif self.loads is Loads.SHIFTED and not self.ordered:
            depth *= 2
        across = min(across, next_power_of_two(self.all_across))
        down = self.most_threads // across
        if (
            ceil_div(self.all_across, across) * ceil_div(self.length, down * depth)
            < enough_blocks(self.card) // 2
        ):
            depth //= 2
        depth = max(depth, shortest_piece(self.problem) // down)
        return self._tile(down, min(depth, CHUNK // down) if self.ordered else depth, MAX_THREADS)

    def tile(self) -> Tile:
        if self.length <= SHORT_COLUMN:
            return Tile(across=_SMALL_BLOCK, depth=self.length)
        return self._in_one_wave() or self._whole() or self._in_pieces()


def cover_walked_columns(problem: ReduceProblem, card: Card, loads: Loads) -> Cover:
    g, width = problem.geometry, _columns_per_thread(problem, loads)
    tile = _Tiler(problem, card, loads).tile()
    return Cover(
        loads.value[g.length <= SHORT_COLUMN],
        (round_up(tile.across * tile.down, WARP),),
        (tile.across * width | 1) * tile.down * accumulator_bytes(problem.recipe),
        tile.down * tile.depth,
        ceil_div(_threads_across(problem, loads), tile.across),
        tile,
        period=ceil_div(g.inner, width),
    )
