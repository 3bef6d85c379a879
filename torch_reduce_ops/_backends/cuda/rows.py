"""Covers a reduction along the fastest dim."""

from __future__ import annotations

from ..._geometry import ceil_div, next_power_of_two, previous_power_of_two, round_up
from ..._problem import CHUNK, PACK_BYTES, ReduceProblem
from ..gpu import WARP, Card, accumulator_bytes, shortest_piece
from . import tuning
from .cover import SEGMENT_BYTES, Cover, ReduceKernel, Tile, enough_blocks, in_segments
from .launch import MAX_THREADS
from .staged_runs import cover_staged_runs

_PACKS_PER_LANE = 4
_ROWS_PER_GROUP = 4
_MOST_BLOCK_Z = 64
_LONGEST_TINY_ROW_BYTES = 64
_CLUSTER_TILE_BYTES = 4096
_MOST_CLUSTER_BLOCKS = 8
_MOST_CLUSTER_WARPS = 32
_SEGMENTS_IN_FLIGHT = 2


def _tiny_rows(problem: ReduceProblem, card: Card) -> Cover:
    g = problem.geometry
    stride = g.inner_stride * problem.element_size
    per_thread = min(
        ceil_div(tuning.TINY_TILE_BYTES, stride * MAX_THREADS),
        g.rows // (MAX_THREADS * 2 * card.multiprocessors),
    )
    rows = MAX_THREADS * max(per_thread, 1)
    # A thread reads whole words from its row's start, perhaps far past its end.
    shared_bytes = rows * stride + _LONGEST_TINY_ROW_BYTES + 2 * PACK_BYTES
    return Cover(
        ReduceKernel.TINY_ROWS, (MAX_THREADS,), shared_bytes, g.length, ceil_div(g.rows, rows), Tile(rows)
    )


def _short_rows(problem: ReduceProblem, packs: int) -> Cover:
    lanes, g = next_power_of_two(packs), problem.geometry
    block = lanes, WARP // lanes, tuning.ROW_THREADS // WARP
    rows = tuning.ROW_THREADS // lanes * _ROWS_PER_GROUP
    return Cover(ReduceKernel.SHORT_ROWS, block, 0, g.length, ceil_div(g.rows, rows))


def _piece_to_fill(problem: ReduceProblem, card: Card, piece: int) -> int:
    """`piece`, halved while there would be too few blocks."""
    g = problem.geometry
    while (
        piece * problem.element_size > tuning.SHORTEST_PIECE_BYTES
        and g.rows * ceil_div(g.length, piece) < enough_blocks(card) // 2
    ):
        piece //= 2
    return piece


def _long_rows(problem: ReduceProblem, card: Card) -> Cover:
    g, size, ordered = problem.geometry, problem.element_size, problem.recipe.ordered
    piece = g.length
    if piece * size > (tuning.WHOLE_ROW_BYTES if g.rows >= enough_blocks(card) else tuning.UNSPLIT_BYTES):
        piece = min(CHUNK, tuning.PIECE_BYTES // 2 // size) if ordered else tuning.PIECE_BYTES // size
        piece = _piece_to_fill(problem, card, piece)
    packs = ceil_div(piece * size, PACK_BYTES)
    lanes = min(WARP, next_power_of_two(ceil_div(packs, _PACKS_PER_LANE)))
    tiles = ceil_div(packs, lanes * _PACKS_PER_LANE)
    # An index makes the shuffles at a warp's end dear, so fewer warps take more tiles.
    threads = tuning.ROW_THREADS // (2 if problem.recipe.indexed and g.rows >= enough_blocks(card) else 1)
    # As few rounds as the block's warps allow, and no more warps than fill those rounds.
    groups = ceil_div(tiles, ceil_div(tiles, threads // WARP))
    items = min(_MOST_BLOCK_Z, max(1, threads // (lanes * groups)))
    while items * lanes > WARP and items > 1 and g.rows < items * card.multiprocessors:
        items //= 2
    shared_bytes = items * (tiles if ordered else groups) * accumulator_bytes(problem.recipe)
    block = lanes, groups, items
    return Cover(
        ReduceKernel.LONG_ROWS, block, shared_bytes, piece, g.rows, items_per_block=items, rows_first=False
    )


def _cluster_rows(problem: ReduceProblem, card: Card) -> Cover | None:
    g, row_bytes = problem.geometry, problem.geometry.length * problem.element_size
    one_block_will_do = g.rows >= enough_blocks(card) and row_bytes <= tuning.WHOLE_ROW_BYTES
    if card.cluster_blocks < 2 or row_bytes <= tuning.CLUSTER_ROW_BYTES or one_block_will_do:
        return None
    tiles = ceil_div(row_bytes, _CLUSTER_TILE_BYTES)
    to_fill = previous_power_of_two(2 * card.multiprocessors // g.rows)
    to_cover = next_power_of_two(ceil_div(tiles, tuning.CLUSTER_WARPS))
    blocks = min(_MOST_CLUSTER_BLOCKS, card.cluster_blocks, max(2, to_fill, to_cover))
    if tiles > blocks * _MOST_CLUSTER_WARPS // 2:
        # So large a block needs a multiprocessor to itself, and not all of those can join a cluster.
        blocks = min(blocks, card.multiprocessors * 3 // 4 // g.rows)
    if tiles > blocks * _MOST_CLUSTER_WARPS:
        return None
    warps = ceil_div(tiles, blocks)
    shared_bytes = 2 * tiles * accumulator_bytes(problem.recipe)
    return Cover(
        ReduceKernel.CLUSTER_ROWS, (warps * WARP,), shared_bytes, g.length, g.rows, blocks_per_item=blocks
    )


def _shifted_piece(problem: ReduceProblem, card: Card, length: int) -> int:
    size, ordered = problem.element_size, problem.recipe.ordered
    if length <= (CHUNK if ordered else tuning.UNSPLIT_BYTES // size):
        return length
    piece = tuning.SHIFTED_PIECE_BYTES // size
    piece = _piece_to_fill(problem, card, min(piece, CHUNK) if ordered else piece)
    return max(piece, shortest_piece(problem))


def _shifted_rows(problem: ReduceProblem, card: Card) -> Cover:
    g, recipe = problem.geometry, problem.recipe
    segment = SEGMENT_BYTES // problem.element_size
    pads_runs = g.runs > 1 and not recipe.ordered and not recipe.indexed
    period = round_up(g.run_length, segment) if pads_runs else g.run_length
    piece = _shifted_piece(problem, card, g.runs * period)
    lanes, across = in_segments(piece * problem.element_size)
    large_blocks = piece >= g.length or (problem.element_size == 8 and g.runs == 1)
    most_threads = MAX_THREADS if large_blocks else MAX_THREADS // 2

    def threads_for(rows: int) -> int:
        """No more than fill the fewest rounds."""
        turns = ceil_div(rows * across, _SEGMENTS_IN_FLIGHT)
        return round_up(ceil_div(turns, ceil_div(turns, most_threads)), WARP)

    def busy_share(rows: int) -> float:
        return rows * across / round_up(rows * across, threads_for(rows) * _SEGMENTS_IN_FLIGHT)

    # The smallest block that is worth its start, and that few lanes idle in.
    fewest = min(g.rows, max(1, tuning.SHIFTED_TILE_BYTES // SEGMENT_BYTES // across))
    most = min(g.rows // enough_blocks(card), 2 * MAX_THREADS * _SEGMENTS_IN_FLIGHT // across)
    rows = next((rows for rows in range(fewest, most + 1) if busy_share(rows) >= 0.85), fewest)
    threads = threads_for(rows)
    return Cover(
        ReduceKernel.ROWS_IN_RUNS if g.runs > 1 else ReduceKernel.SHIFTED_ROWS,
        (threads,),
        rows * across // lanes * accumulator_bytes(problem.recipe),
        piece,
        ceil_div(g.rows, rows),
        Tile(rows, across, depth=lanes),
        rows_first=g.runs > 1,
        period=period,
        padding=g.runs * period - g.length,
        tail_bytes=(g.run_length if pads_runs else g.length) % segment * problem.element_size,
    )


def cover_rows(problem: ReduceProblem, card: Card) -> Cover:
    g, size = problem.geometry, problem.element_size
    row_bytes, stride = g.length * size, g.inner_stride * size
    if g.runs == 1 and problem.aligned(g.length, g.inner_stride, g.outer_stride):
        # An index makes each shuffle three, and long rows need fewer.
        short = row_bytes <= tuning.SHORT_ROW_BYTES // (2 if problem.recipe.indexed else 1)
        if short:
            return _short_rows(problem, row_bytes // PACK_BYTES)
        return _cluster_rows(problem, card) or _long_rows(problem, card)
    # Rows a multiple of 32 bytes apart would share a few banks of shared memory.
    if g.runs == g.outer == 1 and max(row_bytes, stride) <= _LONGEST_TINY_ROW_BYTES and stride % 32:
        return _tiny_rows(problem, card)
    return cover_staged_runs(problem, card) or _shifted_rows(problem, card)
