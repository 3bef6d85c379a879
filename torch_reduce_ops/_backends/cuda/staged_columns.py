"""Covers neighbouring columns of narrow elements, by slabs in shared memory."""

from __future__ import annotations

from collections import Counter

from ..._geometry import ceil_div, next_power_of_two, previous_power_of_two, round_up
from ..._problem import PACK_BYTES, ReduceProblem
from ..gpu import WARP, Card, accumulator_bytes, shortest_piece
from . import tuning
from .cover import Cover, ReduceKernel, Slab, Tile, enough_blocks, stretches, writes_densely
from .launch import MAX_THREADS, MOST_SHARED_BYTES

_WORD_BYTES = 4
_THREADS = 128
_BATCH = 8
_DEEPEST_ORDERED = 64
_MOST_ROWS_TO_A_THREAD = 1 << 16


def _words(problem: ReduceProblem) -> int:
    return ceil_div(problem.geometry.inner * problem.element_size, _WORD_BYTES)


def _rows_are_close(problem: ReduceProblem) -> bool:
    """Whether what lies between them may as well be copied too."""
    g = problem.geometry
    return g.inner <= g.reduce_stride <= g.inner * 9 // 8 + PACK_BYTES // problem.element_size


def _cover(
    problem: ReduceProblem, outers: int, tile: Tile, piece: int, threads: int, apart: bool = False
) -> Cover:
    """With `apart`, the outers are staged as stretches even if they lie together."""
    g, size, recipe = problem.geometry, problem.element_size, problem.recipe
    width = tile.across * _WORD_BYTES // size
    columns, rows = min(width, g.inner), min(piece, tile.down * tile.depth)
    outer_bytes, stride = ((rows - 1) * g.reduce_stride + columns) * size, g.outer_stride * size
    if columns < g.inner or not _rows_are_close(problem):
        slab = stretches(rows, columns * size, g.reduce_stride * size, threads)
    elif outers > 1 and (apart or stride > outer_bytes * 9 // 8 + PACK_BYTES):
        slab = stretches(outers, outer_bytes, stride, threads)
    else:
        slab = Slab(round_up((outers - 1) * stride + outer_bytes, PACK_BYTES) + 2 * PACK_BYTES)
    holds_results = tile.down == 1 and piece == g.length and writes_densely(problem)
    if holds_results:
        kept_bytes = outers * columns * recipe.result.itemsize + PACK_BYTES
    else:
        kept_bytes = (outers * columns | 1) * tile.down * accumulator_bytes(recipe)
    return Cover(
        ReduceKernel.STAGED_COLUMNS,
        (threads,),
        slab.bytes * (2 if piece > rows else 1) + kept_bytes,
        piece,
        ceil_div(g.outer, outers) * ceil_div(g.inner, width),
        tile,
        period=ceil_div(g.inner, width),
        slab=slab._replace(outers=outers, holds_results=holds_results),
    )


def _bank_conflicts(problem: ReduceProblem, c: Cover) -> int:
    """The most words that the first warp wants from one bank at once."""
    g, size, outers = problem.geometry, problem.element_size, c.slab.outers
    by_outers = c.slab.pitch and outers > 1
    outer_pitch = c.slab.pitch if by_outers else g.outer_stride * size
    row_pitch = c.slab.pitch if c.slab.pitch and not by_outers else g.reduce_stride * size
    words = set()
    for slot in range(min(WARP, outers * c.tile.down * c.tile.across)):
        line, x = divmod(slot, c.tile.across)
        y, outer = divmod(line, outers)
        words.add((outer * outer_pitch + y * c.tile.depth * row_pitch) // _WORD_BYTES + x)
    return max(Counter(word % WARP for word in words).values())


def in_one_slab(problem: ReduceProblem, card: Card) -> Cover | None:
    """None if the columns are too long, or would leave threads idle."""
    g, size, recipe, words = problem.geometry, problem.element_size, problem.recipe, _words(problem)
    result_bytes = recipe.result.itemsize if writes_densely(problem) else accumulator_bytes(recipe)
    word_bytes = g.length * _WORD_BYTES + _WORD_BYTES // size * result_bytes
    outer_bytes = g.length * g.reduce_stride * size + g.inner * result_bytes
    outers, across, threads = 1, words, _THREADS
    if _rows_are_close(problem) and outer_bytes <= tuning.SLAB_BYTES * 7 // 3:
        outers = max(1, min(g.outer, round(tuning.SLAB_BYTES / outer_bytes)))
        # Where there is work to spare across the columns and for the card, fewer threads set up less.
        many_blocks = g.outer // outers > 3 * enough_blocks(card)
        if many_blocks and outer_bytes <= tuning.SLAB_BYTES and outers * words >= threads:
            threads //= 2
    elif word_bytes * threads <= 2 * tuning.SLAB_BYTES:
        rounds = min(4, previous_power_of_two(tuning.SLAB_BYTES * 3 // 2 // (word_bytes * threads)))
        across = ceil_div(words, ceil_div(words, rounds * threads - 4))  # A pack to spare for the shift.
        if across < WARP:
            return None
    else:
        return None

    # Threads go down the columns only where too few would be busy across them.
    down = max(1, min(threads // (outers * across), g.length // (3 * _BATCH)))
    depth = ceil_div(g.length, down)
    if recipe.ordered:
        depth = min(_DEEPEST_ORDERED, max(_BATCH, next_power_of_two(depth)))
        if g.length > 2 * depth:  # Subtrees a power of two apart would share banks.
            return None

    def with_depth(depth: int, apart: bool) -> Cover:
        tile = Tile(across=across, down=ceil_div(g.length, depth), depth=depth)
        slots = outers * across * tile.down
        evenly = round_up(ceil_div(slots, max(1, round(slots / threads))), WARP)
        return _cover(problem, outers, tile, g.length, evenly, apart)

    depths = range(depth, depth + (4 if down > 1 and not recipe.ordered else 1))
    ways = (False, True) if outers > 1 else (False,)
    covers = [with_depth(each, apart) for apart in ways for each in depths]
    fitting = (each for each in covers if each.shared_bytes <= MOST_SHARED_BYTES)
    # Up to four ways, shared memory still keeps up.
    return min(fitting, key=lambda each: max(4, _bank_conflicts(problem, each)), default=None)


def in_many_slabs(problem: ReduceProblem, card: Card) -> Cover | None:
    """For a reduction with no order to keep. None if there would be too few blocks, or too little in each."""
    g, words, enough = problem.geometry, _words(problem), 1.8 * card.multiprocessors
    # The widest strips that fill the card whole, or else in pieces.
    widest_of_all = MAX_THREADS if words <= MAX_THREADS and _rows_are_close(problem) else _THREADS
    for widest, splits in ((widest_of_all, False), (128, False), (64, False), (64, True), (32, True)):
        strips = g.outer * ceil_div(words, widest)
        pieces = min(3 * card.multiprocessors // strips, g.length // shortest_piece(problem)) if splits else 1
        if strips * pieces >= enough:
            break
    else:
        return None
    across = ceil_div(words, ceil_div(words, widest))
    down = max(1, _THREADS // across)
    # A few blocks need more in flight each. More blocks need room for the next launch's beside them.
    few = strips * pieces < 2.35 * card.multiprocessors
    slab_bytes = tuning.SLAB_BYTES * (14 if few else 9) // 8
    rows = max(2 * _BATCH, slab_bytes // (across * _WORD_BYTES + PACK_BYTES))
    rows = min(rows, g.length // pieces // 2)
    depth = rows // down // _BATCH * _BATCH
    if depth == 0 or across < WARP // 4:
        return None
    if across < WARP:
        depth -= 1  # Spreads the subtrees over the banks.
    piece = min(ceil_div(g.length, pieces), down * _MOST_ROWS_TO_A_THREAD // 2)
    tile = Tile(across=across, down=down, depth=depth)
    cover = _cover(problem, 1, tile, piece, round_up(across * down, WARP))
    return cover if cover.shared_bytes <= MOST_SHARED_BYTES else None
