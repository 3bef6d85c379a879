"""How each family of reduction kernels covers a problem. The kernels' headers say what they need."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from ..._geometry import ceil_div, next_power_of_two, previous_power_of_two
from ..._problem import CHUNK, PACK_BYTES, ReduceProblem
from ..gpu import Card
from . import tuning
from .launch import MAX_THREADS, WARP

_PACKS_PER_LANE = 4
_ROWS_PER_GROUP = 4
_MOST_ORDERED_BATCHES = 8
_MOST_BLOCK_Z = 64
_SHARED_BYTES = 48 * 1024
_SHORTEST_PIECE = CHUNK // WARP  # The fold kernel takes a chunk's pieces in one warp.


class ReduceKernel(IntEnum):
    TINY_ROWS = 0
    SHORT_ROWS = 1
    SHORT_ROWS_SHIFTED = 2
    LONG_ROWS = 3
    LONG_ROWS_SHIFTED = 4
    LONG_ROWS_IN_RUNS = 5
    COLUMNS = 6
    COLUMNS_SHIFTED = 7
    COLUMNS_SCALAR = 8
    NARROW_COLUMNS = 9
    FOLD = 10


class Cover(NamedTuple):
    """A launch over `n` pieces of each row has ceil(n * items_per_piece / items_per_block) blocks."""

    kernel: ReduceKernel
    block: tuple[int, ...]
    shared_bytes: int
    piece_length: int
    items_per_piece: int
    items_per_block: int = 1
    packs_per_outer: int = 1
    rows_per_block: int = 1


def accumulator_bytes(problem: ReduceProblem) -> int:
    return 16 if problem.recipe.indexed else problem.recipe.accumulator.itemsize


def _shortest_piece(problem: ReduceProblem) -> int:
    """Keeps the partials under 2% of the input, even if a row's last piece is nearly empty."""
    return max(_SHORTEST_PIECE, 128 * accumulator_bytes(problem) // problem.element_size)


def _enough_blocks(card: Card) -> int:
    return card.multiprocessors * tuning.BLOCKS_PER_MULTIPROCESSOR


def _tiny_rows(problem: ReduceProblem, card: Card) -> Cover:
    g = problem.geometry
    stride = g.inner_stride * problem.element_size
    per_thread = min(
        tuning.TINY_TILE_BYTES // (stride * MAX_THREADS), g.inner // (MAX_THREADS * 2 * card.multiprocessors)
    )
    rows = MAX_THREADS * max(per_thread, 1)
    # A thread reads whole words from its row's start, up to 36 bytes.
    shared_bytes = rows * stride + 4 * PACK_BYTES
    return Cover(
        ReduceKernel.TINY_ROWS, (MAX_THREADS,), shared_bytes, g.length, g.inner, rows, rows_per_block=rows
    )


def _short_rows(problem: ReduceProblem, packs: int, aligned: bool) -> Cover:
    kernel = ReduceKernel.SHORT_ROWS if aligned else ReduceKernel.SHORT_ROWS_SHIFTED
    lanes, g = next_power_of_two(packs), problem.geometry
    block = lanes, WARP // lanes, tuning.ROW_THREADS // WARP
    return Cover(kernel, block, 0, g.length, g.rows, tuning.ROW_THREADS // lanes * _ROWS_PER_GROUP)


def _row_piece_length(problem: ReduceProblem, card: Card) -> int:
    g, size = problem.geometry, problem.element_size
    row_bytes = g.length * size
    if row_bytes <= (tuning.WHOLE_ROW_BYTES if g.rows >= _enough_blocks(card) else tuning.UNSPLIT_BYTES):
        return g.length
    piece = CHUNK if problem.recipe.ordered else tuning.PIECE_BYTES // size
    while piece * size > 8192 and g.rows * ceil_div(g.length, piece) < card.multiprocessors:
        piece //= 2
    return piece


def _long_rows(problem: ReduceProblem, card: Card, aligned: bool) -> Cover:
    g = problem.geometry
    piece = _row_piece_length(problem, card)
    packs = ceil_div(piece * problem.element_size, PACK_BYTES)
    lanes = min(WARP, next_power_of_two(ceil_div(packs, _PACKS_PER_LANE)))
    tiles = ceil_div(packs, lanes * _PACKS_PER_LANE)
    per_warp = (
        tuning.TILES_PER_WARP if problem.input_bytes >= _enough_blocks(card) * tuning.PIECE_BYTES else 1
    )
    # As few rounds as the block's warps allow, and no more warps than fill those rounds.
    rounds = max(ceil_div(tiles, tuning.ROW_THREADS // WARP), min(tiles, per_warp))
    groups = ceil_div(tiles, rounds)
    per_block = min(_MOST_BLOCK_Z, max(1, tuning.ROW_THREADS // (lanes * groups)))
    while per_block * lanes > WARP and per_block > 1 and g.rows < per_block * card.multiprocessors:
        per_block //= 2
    slots = tiles if problem.recipe.ordered else groups
    kernel = ReduceKernel.LONG_ROWS if aligned else ReduceKernel.LONG_ROWS_SHIFTED
    kernel = ReduceKernel.LONG_ROWS_IN_RUNS if g.runs > 1 else kernel
    shared_bytes = per_block * slots * accumulator_bytes(problem)
    return Cover(kernel, (lanes, groups, per_block), shared_bytes, piece, g.rows, per_block)


def _cover_rows(problem: ReduceProblem, card: Card) -> Cover:
    g, size = problem.geometry, problem.element_size
    packs = ceil_div(g.length * size, PACK_BYTES)
    aligned = g.runs == 1 and problem.aligned(g.length, g.inner_stride, g.outer_stride)
    if g.runs > 1 or packs > tuning.SHORT_ROW_PACKS:
        return _long_rows(problem, card, aligned)
    if not aligned and packs <= 2 and g.outer == 1 and 0 < g.inner_stride * size <= 64:
        return _tiny_rows(problem, card)
    return _short_rows(problem, packs, aligned)


def _column_shared_bytes(problem: ReduceProblem, threads: int, width: int) -> int:
    return (threads + 4) * width * accumulator_bytes(problem)


def _narrow_columns(problem: ReduceProblem, card: Card) -> Cover:
    g, size = problem.geometry, problem.element_size
    row_bytes = g.reduce_stride * size
    most_down = previous_power_of_two(MAX_THREADS // g.inner)
    piece = max(
        min(_shortest_piece(problem), next_power_of_two(g.length)),
        previous_power_of_two(tuning.NARROW_TILE_BYTES // row_bytes),
    )
    if problem.recipe.ordered:
        piece = min(piece, CHUNK, most_down * 8 * _MOST_ORDERED_BATCHES)
    piece = max(8, min(piece, next_power_of_two(g.length)))
    down = max(1, min(most_down, piece // 32))
    tile_bytes = (min(piece, g.length) - 1) * row_bytes + (g.inner - 1) * g.inner_stride * size + size
    outers = 1
    if g.outer_stride * size <= 2 * tile_bytes:
        fit = 1 + max(0, tuning.NARROW_TILE_BYTES // 2 - tile_bytes) // max(g.outer_stride * size, 1)
        outers = max(1, min(fit, g.outer // card.multiprocessors))
    at_once = max(1, min(outers, MAX_THREADS // (g.inner * down)))
    outers -= outers % at_once
    staged = (outers - 1) * g.outer_stride * size + tile_bytes + 2 * PACK_BYTES
    block = at_once * g.inner, down
    shared_bytes = _column_shared_bytes(problem, block[0] * down, 1) + staged * 9 // 8 + 2 * PACK_BYTES
    blocks = ceil_div(g.outer, outers)
    return Cover(ReduceKernel.NARROW_COLUMNS, block, shared_bytes, piece, blocks, rows_per_block=outers)


def _columns(problem: ReduceProblem, card: Card, kernel: ReduceKernel) -> Cover:
    g, ordered = problem.geometry, problem.recipe.ordered
    width = 1 if kernel is ReduceKernel.COLUMNS_SCALAR else PACK_BYTES // problem.element_size
    batch = 4 if kernel is ReduceKernel.COLUMNS_SHIFTED else 8
    packs_per_outer = ceil_div(g.inner, width)
    packs = g.outer * packs_per_outer
    threads = tuning.COLUMN_THREADS
    while _column_shared_bytes(problem, threads, width) > _SHARED_BYTES:
        threads //= 2
    all_batches = next_power_of_two(ceil_div(g.length, batch))
    enough = _enough_blocks(card)

    # Threads go down a column when it is long, or when there are too few columns to go round.
    batches = min(tuning.COLUMN_BATCHES, all_batches)
    narrowest = min(tuning.COLUMN_PACKS, next_power_of_two(packs))
    down = min(all_batches // batches, threads // narrowest)
    while True:
        blocks = ceil_div(packs, threads // down) * ceil_div(g.length, down * batches * batch)
        whole = down * batches >= all_batches
        if blocks < enough and batches > 1 and threads // down > min(8, narrowest):
            down, batches = down * 2, batches // 2
        elif not whole and down * batches * batch < _shortest_piece(problem):
            down, batches = (down * 2, batches) if ordered else (down, batches * 2)
        elif ordered and down * batches * batch > CHUNK:
            batches //= 2
        else:
            break
    across = min(threads // down, packs)
    if down > 1:
        across = ceil_div(packs, ceil_div(packs, across)) if packs < 4 * across else across
    shared_bytes = _column_shared_bytes(problem, across * down, width)
    blocks = ceil_div(packs, across)
    return Cover(kernel, (across, down), shared_bytes, down * batches * batch, blocks, 1, packs_per_outer)


def _cover_columns(problem: ReduceProblem, card: Card) -> Cover:
    g, size = problem.geometry, problem.element_size
    aligned = g.inner_stride == 1 and problem.aligned(g.inner, g.reduce_stride, g.outer_stride)
    row_bytes = g.reduce_stride * size
    narrow = (g.inner - 1) * g.inner_stride * size < row_bytes <= tuning.NARROW_ROW_BYTES and g.inner <= 48
    # A piece is staged whole.
    narrow &= min(g.length, _shortest_piece(problem)) * row_bytes <= tuning.NARROW_TILE_BYTES
    if narrow and (not aligned or (problem.recipe.ordered and g.length > 64)):
        return _narrow_columns(problem, card)
    if aligned:
        return _columns(problem, card, ReduceKernel.COLUMNS)
    shifted = g.inner_stride == 1 and g.inner * size >= PACK_BYTES
    return _columns(problem, card, ReduceKernel.COLUMNS_SHIFTED if shifted else ReduceKernel.COLUMNS_SCALAR)


def cover(problem: ReduceProblem, card: Card) -> Cover:
    return (_cover_rows if problem.geometry.reduce_stride == 1 else _cover_columns)(problem, card)
