"""Covers a few closely packed columns, by one flat stretch in shared memory."""

from __future__ import annotations

from ..._geometry import ceil_div, next_power_of_two, previous_power_of_two, round_up
from ..._problem import CHUNK, PACK_BYTES, ReduceProblem
from ..gpu import WARP, Card, accumulator_bytes, shortest_piece
from . import tuning
from .cover import SHORT_COLUMN, Cover, ReduceKernel, Tile
from .launch import MAX_THREADS

NARROW_DEPTH = 32


def _narrow_tile_bytes(problem: ReduceProblem) -> int:
    return tuning.NARROW_TILE_BYTES // (2 if problem.recipe.indexed else 1)


def fits_narrow_tile(problem: ReduceProblem) -> bool:
    g = problem.geometry
    piece_bytes = min(g.length, shortest_piece(problem)) * g.reduce_stride * problem.element_size
    # A block takes several outers only if little lies between them.
    fills_a_block = piece_bytes >= 512 or g.outer_stride <= 2 * g.length * g.reduce_stride
    packed = 0 < (g.inner - 1) * g.inner_stride < g.reduce_stride
    return packed and fills_a_block and piece_bytes <= _narrow_tile_bytes(problem)


def cover_narrow_columns(problem: ReduceProblem, card: Card) -> Cover:
    g, size = problem.geometry, problem.element_size
    fitting = min(CHUNK, _narrow_tile_bytes(problem) // (g.reduce_stride * size))
    piece = g.length if g.length <= fitting else previous_power_of_two(fitting)
    depth = min(NARROW_DEPTH, max(8, next_power_of_two(piece)))
    down, piece_bytes = ceil_div(piece, depth), piece * g.reduce_stride * size
    outers, outer_bytes = 1, g.outer_stride * size
    if outer_bytes <= 2 * piece_bytes:
        fitting = _narrow_tile_bytes(problem) // 2 // max(outer_bytes, piece_bytes)
        outers = max(1, min(fitting, g.outer // card.multiprocessors))
    subtrees = outers * down * g.inner
    threads = round_up(ceil_div(subtrees, ceil_div(subtrees, MAX_THREADS)), WARP)
    staged_bytes = (outers - 1) * outer_bytes + piece_bytes + 3 * PACK_BYTES
    return Cover(
        ReduceKernel.SHORT_NARROW_COLUMNS if g.length <= SHORT_COLUMN else ReduceKernel.NARROW_COLUMNS,
        (threads,),
        staged_bytes + (subtrees * accumulator_bytes(problem.recipe) if down > 1 else 0),
        piece,
        ceil_div(g.outer, outers),
        Tile(outers, g.inner, down, depth),
    )
