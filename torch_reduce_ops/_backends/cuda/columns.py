"""Covers a reduction along a dim that is not the fastest."""

from __future__ import annotations

from enum import Enum

from ..._geometry import ceil_div, next_power_of_two, previous_power_of_two, round_up
from ..._problem import CHUNK, PACK_BYTES, ReduceProblem
from ..gpu import Card
from . import tuning
from .cover import Cover, ReduceKernel, Tile, accumulator_bytes, enough_blocks, shortest_piece
from .launch import MAX_THREADS, WARP

_SHORT_COLUMN = 4
_MOST_ORDERED_BATCHES = 8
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


def _column_tile(problem: ReduceProblem, card: Card, loads: Loads) -> Tile:
    length, ordered = problem.geometry.length, problem.recipe.ordered
    threads = tuning.COLUMN_THREADS
    while threads * _columns_per_thread(problem, loads) * accumulator_bytes(problem) > _SHARED_BYTES:
        threads //= 2
    if length <= _SHORT_COLUMN:
        return Tile(across=threads, depth=length)

    all_across, batch = _threads_across(problem, loads), 4 if loads is Loads.SHIFTED else 8
    wanted_across = {Loads.ALIGNED: tuning.COLUMN_PACKS, Loads.SHIFTED: 2 * tuning.COLUMN_PACKS}.get(
        loads, WARP
    )
    narrowest = min(wanted_across, next_power_of_two(all_across))
    most_down, deepest = threads // narrowest, batch * _MOST_ORDERED_BATCHES

    def tile(depth: int) -> Tile:
        down = min(most_down, ceil_div(length, depth))
        if not ordered:
            depth = round_up(ceil_div(length, down * ceil_div(length, down * depth)), batch)
        most_across = threads // down // narrowest * narrowest
        across = (
            ceil_div(all_across, ceil_div(all_across, most_across))
            if all_across < 4 * most_across
            else most_across
        )
        return Tile(across=across, down=down, depth=depth)

    def blocks(tile: Tile) -> int:
        return ceil_div(all_across, tile.across) * ceil_div(length, tile.down * tile.depth)

    def may_split(depth: int) -> bool:
        return most_down * depth >= min(length, shortest_piece(problem))

    depth = min(tuning.COLUMN_DEPTH, deepest, max(batch, next_power_of_two(length)))
    # A deeper walk is worth it if it saves the fold.
    if most_down * depth < length <= most_down * 2 * depth and (2 * depth <= deepest or not ordered):
        return tile(2 * depth)
    while depth > batch and may_split(depth // 2) and blocks(tile(depth)) < enough_blocks(card):
        if most_down * depth >= length > most_down * depth // 2:
            break
        depth //= 2
    while not may_split(depth):
        depth *= 2
    return tile(min(depth, CHUNK // most_down) if ordered else depth)


def cover_with(problem: ReduceProblem, loads: Loads, tile: Tile) -> Cover:
    g, width = problem.geometry, _columns_per_thread(problem, loads)
    return Cover(
        loads.value[g.length <= _SHORT_COLUMN],
        (round_up(tile.across * tile.down, WARP),),
        (tile.across * width | 1) * tile.down * accumulator_bytes(problem),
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
        staged_bytes + (subtrees * accumulator_bytes(problem) if down > 1 else 0),
        piece,
        ceil_div(g.outer, outers),
        Tile(outers, g.inner, down, depth),
    )


def cover_columns(problem: ReduceProblem, card: Card) -> Cover:
    g, size = problem.geometry, problem.element_size
    aligned = g.inner_stride == 1 and problem.aligned(g.inner, g.reduce_stride, g.outer_stride)
    narrow = g.reduce_stride * size <= tuning.NARROW_ROW_BYTES and _fits_narrow_tile(problem)
    if narrow and (not aligned or (problem.recipe.ordered and g.length > 64)):
        return _narrow_columns(problem, card)
    shifted = size == 1 and g.inner_stride == 1 and g.inner >= PACK_BYTES
    loads = Loads.ALIGNED if aligned else Loads.SHIFTED if shifted else Loads.SCALAR
    return cover_with(problem, loads, _column_tile(problem, card, loads))
