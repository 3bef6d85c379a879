"""Covers a reduction along a dim that is not the fastest."""

from __future__ import annotations

from enum import Enum

import torch

from ..._geometry import ceil_div, next_power_of_two, previous_power_of_two, round_up
from ..._problem import CHUNK, PACK_BYTES, Finish, ReduceProblem
from ..gpu import WARP, Card, accumulator_bytes, shortest_piece
from . import tuning
from .cover import Cover, ReduceKernel, Tile, enough_blocks
from .launch import MAX_THREADS
from .staged_columns import in_many_slabs, in_one_slab

_SHORT_COLUMN = 4
_MOST_ORDERED_BATCHES = 8
_LONGEST_PIECE = 1 << 30  # The kernels count its elements in 32 bits.
_SMALL_BLOCK = 128
_NARROW_DEPTH = 32
_SHARED_BYTES = 44 * 1024


class Loads(Enum):
    """Each has a kernel for long columns, and one for short."""

    ALIGNED = ReduceKernel.COLUMNS, ReduceKernel.SHORT_COLUMNS
    SHIFTED = ReduceKernel.COLUMNS_SHIFTED, ReduceKernel.SHORT_COLUMNS_SHIFTED
    SCALAR = ReduceKernel.COLUMNS_SCALAR, ReduceKernel.SHORT_COLUMNS_SCALAR


def _columns_per_thread(problem: ReduceProblem, loads: Loads) -> int:
    if loads is not Loads.SCALAR:
        return PACK_BYTES // problem.element_size
    return (4 if problem.element_size < 8 else 2) * (2 if problem.geometry.length <= _SHORT_COLUMN else 1)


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
        across = self.narrowest if self.ordered and self.loads is Loads.ALIGNED else 2 * self.narrowest
        across = min(across, next_power_of_two(self.all_across))
        down, depth = self.most_threads // across, tuning.COLUMN_DEPTH
        if self.loads is Loads.SHIFTED and not self.ordered:
            depth *= 2
        if (
            ceil_div(self.all_across, across) * ceil_div(self.length, down * depth)
            < enough_blocks(self.card) // 2
        ):
            depth //= 2
        depth = max(depth, shortest_piece(self.problem) // down)
        return self._tile(down, min(depth, CHUNK // down) if self.ordered else depth, MAX_THREADS)

    def tile(self) -> Tile:
        if self.length <= _SHORT_COLUMN:
            return Tile(across=_SMALL_BLOCK, depth=self.length)
        return self._in_one_wave() or self._whole() or self._in_pieces()


def cover_with(problem: ReduceProblem, loads: Loads, tile: Tile) -> Cover:
    g, width = problem.geometry, _columns_per_thread(problem, loads)
    return Cover(
        loads.value[g.length <= _SHORT_COLUMN],
        (round_up(tile.across * tile.down, WARP),),
        (tile.across * width | 1) * tile.down * accumulator_bytes(problem.recipe),
        tile.down * tile.depth,
        ceil_div(_threads_across(problem, loads), tile.across),
        tile,
        period=ceil_div(g.inner, width),
    )


def _narrow_tile_bytes(problem: ReduceProblem) -> int:
    return tuning.NARROW_TILE_BYTES // (2 if problem.recipe.indexed else 1)


def _fits_narrow_tile(problem: ReduceProblem) -> bool:
    g = problem.geometry
    piece_bytes = min(g.length, shortest_piece(problem)) * g.reduce_stride * problem.element_size
    # A block takes several outers only if little lies between them.
    fills_a_block = piece_bytes >= 512 or g.outer_stride <= 2 * g.length * g.reduce_stride
    packed = 0 < (g.inner - 1) * g.inner_stride < g.reduce_stride
    return packed and fills_a_block and piece_bytes <= _narrow_tile_bytes(problem)


def _narrow_columns(problem: ReduceProblem, card: Card) -> Cover:
    g, size = problem.geometry, problem.element_size
    fitting = min(CHUNK, _narrow_tile_bytes(problem) // (g.reduce_stride * size))
    piece = g.length if g.length <= fitting else previous_power_of_two(fitting)
    depth = min(_NARROW_DEPTH, max(8, next_power_of_two(piece)))
    down, piece_bytes = ceil_div(piece, depth), piece * g.reduce_stride * size
    outers, outer_bytes = 1, g.outer_stride * size
    if outer_bytes <= 2 * piece_bytes:
        fitting = _narrow_tile_bytes(problem) // 2 // max(outer_bytes, piece_bytes)
        outers = max(1, min(fitting, g.outer // card.multiprocessors))
    subtrees = outers * down * g.inner
    threads = round_up(ceil_div(subtrees, ceil_div(subtrees, MAX_THREADS)), WARP)
    staged_bytes = (outers - 1) * outer_bytes + piece_bytes + 3 * PACK_BYTES
    return Cover(
        ReduceKernel.SHORT_NARROW_COLUMNS if g.length <= _SHORT_COLUMN else ReduceKernel.NARROW_COLUMNS,
        (threads,),
        staged_bytes + (subtrees * accumulator_bytes(problem.recipe) if down > 1 else 0),
        piece,
        ceil_div(g.outer, outers),
        Tile(outers, g.inner, down, depth),
    )


def _loads_for(problem: ReduceProblem) -> Loads:
    g, recipe, size = problem.geometry, problem.recipe, problem.element_size
    if g.inner_stride != 1 or g.inner * size < PACK_BYTES:
        return Loads.SCALAR
    if problem.aligned(g.inner, g.reduce_stride, g.outer_stride):
        return Loads.ALIGNED
    # Shifting pays where whole words combine, or where the results leave in packs.
    wordwise = not recipe.arithmetic and not recipe.indexed
    if size == 1:
        return Loads.SHIFTED if wordwise else Loads.SCALAR
    stores_packs = g.outer == 1 and g.length <= tuning.COLUMN_DEPTH and recipe.result.itemsize == size
    return Loads.SHIFTED if size == 2 and stores_packs else Loads.SCALAR


def _staged(problem: ReduceProblem, card: Card, loads: Loads, narrow: bool) -> Cover | None:
    """Where it is the fastest way."""
    g, recipe, size = problem.geometry, problem.recipe, problem.element_size
    small = problem.input_bytes < tuning.STAGED_BYTES_PER_MULTIPROCESSOR * card.multiprocessors
    if size > 2 or g.inner_stride != 1 or g.inner == 1 or small:
        return None
    short, wide_results = g.length <= _SHORT_COLUMN, recipe.result == torch.int64
    if loads is Loads.ALIGNED:
        # There, a thread's results would be many packs, or its loads would each touch another cache line.
        many_packs = wide_results and (short or (size == 1 and recipe.arithmetic))
        scattered = g.inner * size <= 32 and not short and g.length <= 64
        return in_one_slab(problem, card) if many_packs or scattered else None
    if narrow:
        return in_one_slab(problem, card) if recipe.indexed or g.length % _NARROW_DEPTH else None
    one_batch_or_so = short or (size == 2 and g.length <= 16)
    if loads is Loads.SHIFTED and g.outer == 1 and one_batch_or_so and recipe.finish is Finish.NONE:
        return None
    long_pays = size == 1 and not recipe.indexed
    return in_one_slab(problem, card) or (in_many_slabs(problem, card) if long_pays else None)


def _narrow_beats_packs(problem: ReduceProblem) -> bool:
    g, recipe = problem.geometry, problem.recipe
    if recipe.ordered or (recipe.arithmetic and problem.element_size == 1):
        return g.length > 8
    return g.outer > 1 and g.length > 512 and not recipe.indexed


def cover_columns(problem: ReduceProblem, card: Card) -> Cover:
    g, loads = problem.geometry, _loads_for(problem)
    narrow = g.reduce_stride * problem.element_size <= tuning.NARROW_ROW_BYTES and _fits_narrow_tile(problem)
    if staged := _staged(problem, card, loads, narrow):
        return staged
    if narrow and (loads is not Loads.ALIGNED or _narrow_beats_packs(problem)):
        return _narrow_columns(problem, card)
    return cover_with(problem, loads, _Tiler(problem, card, loads).tile())
