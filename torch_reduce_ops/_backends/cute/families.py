"""How each family of reduction kernels covers a problem."""

from __future__ import annotations

from typing import NamedTuple

from ..._geometry import ceil_div, next_power_of_two
from ..._problem import CHUNK, PACK_BYTES, ReduceProblem
from ..gpu import WARP, Card, accumulator_bytes, shortest_piece
from . import tuning
from .launch import (
    PACKS_PER_LANE,
    STACK_LEVELS,
    Access,
    Columns,
    LongRows,
    ShortRows,
    Store,
    TinyRows,
    Variant,
)

_SHARED_BYTES = 48 * 1024
_CACHE_LINE_BYTES = 128
_MOST_TINY_UNITS = 4
_SHORTEST_ROW_PIECE_BYTES = 8192
_FEWEST_ROWS_PER_OUTER = 512  # No block of tiny or short rows spans two outers.


class Cover(NamedTuple):
    """A launch over `n` pieces of each row has ceil(n * items_per_piece / items_per_block) blocks."""

    name: str
    variant: Variant
    block: tuple[int, int, int]
    shared_bytes: int
    piece_length: int
    items_per_piece: int
    items_per_block: int = 1
    per_outer: int = 1


def _enough_blocks(card: Card) -> int:
    return card.multiprocessors * tuning.BLOCKS_PER_MULTIPROCESSOR


def _whole_rows(problem: ReduceProblem, name: str, variant: Variant, lanes: int, rows_each: int) -> Cover:
    g, groups = problem.geometry, tuning.ROW_THREADS // lanes
    blocks = ceil_div(g.inner, groups * rows_each)
    return Cover(name, variant, (lanes, groups, 1), 0, g.length, g.outer * blocks, per_outer=blocks)


def _tiny_rows(problem: ReduceProblem, unit_bytes: int, units: int) -> Cover:
    units = 1 if units == 1 else _MOST_TINY_UNITS
    rows = max(1, min(tuning.TINY_ROWS_PER_THREAD, tuning.TINY_BYTES_PER_THREAD // (unit_bytes * units)))
    return _whole_rows(problem, "tiny_rows", TinyRows(problem.recipe, unit_bytes, units, rows), 1, rows)


def _row_piece_length(problem: ReduceProblem, card: Card) -> int:
    g, size = problem.geometry, problem.element_size
    longest = tuning.WHOLE_ROW_BYTES if g.rows >= _enough_blocks(card) else tuning.UNSPLIT_BYTES
    if g.length * size <= longest:
        return g.length
    piece = CHUNK if problem.recipe.ordered else tuning.PIECE_BYTES // size
    while (
        piece * size > _SHORTEST_ROW_PIECE_BYTES and g.rows * ceil_div(g.length, piece) < card.multiprocessors
    ):
        piece //= 2
    return min(piece, g.length)


def _long_rows(problem: ReduceProblem, card: Card, access: Access) -> Cover:
    g, recipe = problem.geometry, problem.recipe
    piece = _row_piece_length(problem, card)
    lanes_wanted = ceil_div(piece * problem.element_size, PACK_BYTES * PACKS_PER_LANE)
    lanes = min(WARP, next_power_of_two(lanes_wanted))
    tiles = ceil_div(lanes_wanted, lanes)
    # As few rounds as the block's warps allow, and no more warps than fill those rounds.
    rounds = max(ceil_div(tiles, tuning.ROW_THREADS // WARP), min(tiles, tuning.TILES_PER_WARP))
    groups = ceil_div(tiles, rounds)
    items = max(1, tuning.ROW_THREADS // (lanes * groups))
    while items > 1 and items * lanes > WARP and g.rows < items * card.multiprocessors:
        items //= 2
    shared_bytes = items * (tiles if recipe.ordered else groups) * accumulator_bytes(recipe)
    variant = LongRows(recipe, access, g.runs > 1, rounds == 1)
    return Cover(
        _name("long_rows", access), variant, (lanes, items, groups), shared_bytes, piece, g.rows, items
    )


def _name(family: str, access: Access) -> str:
    return family if access is Access.ALIGNED else f"{family}_{access.name.lower()}"


def _cover_rows(problem: ReduceProblem, card: Card) -> Cover:
    g, row_bytes = problem.geometry, problem.geometry.length * problem.element_size
    steps = g.run_length, g.run_stride, g.inner_stride, g.outer_stride
    unit_bytes = next(n for n in (16, 8, 4, 2, 1) if problem.aligned(*steps, to=n))
    if g.runs > 1:
        return _long_rows(problem, card, Access.ALIGNED if unit_bytes == PACK_BYTES else Access.ELEMENTS)
    access = {16: Access.ALIGNED, 8: Access.HALVES}.get(unit_bytes, Access.SHIFTED)
    packs = ceil_div(row_bytes, PACK_BYTES)
    if packs > tuning.SHORT_ROW_PACKS or (g.outer > 1 and g.inner < _FEWEST_ROWS_PER_OUTER):
        return _long_rows(problem, card, access)
    if row_bytes <= unit_bytes * (1 if access is Access.ALIGNED else _MOST_TINY_UNITS):
        return _tiny_rows(problem, unit_bytes, row_bytes // unit_bytes)
    variant = ShortRows(problem.recipe, access, tuning.SHORT_ROWS_PER_GROUP)
    name = _name("short_rows", access)
    return _whole_rows(problem, name, variant, next_power_of_two(packs), variant.rows_per_group)


def _column_access(problem: ReduceProblem) -> Access:
    g, size = problem.geometry, problem.element_size
    if g.inner_stride != 1 or g.inner * size < PACK_BYTES:
        return Access.ELEMENTS
    if problem.aligned(g.inner, g.reduce_stride, g.outer_stride):
        return Access.ALIGNED
    return Access.SHIFTED if size < 8 else Access.ELEMENTS


def _column_store(problem: ReduceProblem, access: Access, width: int, piece: int) -> Store:
    g, size = problem.geometry, problem.recipe.result.itemsize
    if piece < g.length:
        return Store.PARTIALS
    unit = min(PACK_BYTES, width * size)
    aligned = problem.out_misalignment % unit == 0 and g.out_outer_stride * size % unit == 0
    return Store.PACKS if access is Access.ALIGNED and g.out_inner_stride == 1 and aligned else Store.ELEMENTS


def _cover_columns(problem: ReduceProblem, card: Card) -> Cover:
    g, recipe, access = problem.geometry, problem.recipe, _column_access(problem)
    width = 1 if access is Access.ELEMENTS else PACK_BYTES // problem.element_size
    batch = tuning.COLUMN_BATCH_ROWS // (2 if access is Access.SHIFTED else 1)
    per_outer = ceil_div(g.inner, width)
    packs, thread_bytes = g.outer * per_outer, width * accumulator_bytes(recipe)
    threads = tuning.COLUMN_THREADS
    while threads * thread_bytes > _SHARED_BYTES:
        threads //= 2

    all_batches = next_power_of_two(ceil_div(g.length, batch))
    batches = min(tuning.COLUMN_BATCHES, all_batches)
    narrowest = min(tuning.COLUMN_PACKS, next_power_of_two(packs), threads)
    down = min(all_batches // batches, threads // narrowest)

    # With too few blocks to go round, more threads go down each column, and then pieces shrink.
    while batches > 1:
        piece = down * batches * batch
        if ceil_div(packs, threads // down) * ceil_div(g.length, piece) >= _enough_blocks(card):
            break
        if threads // down > min(8, narrowest):
            down *= 2
        elif piece >= g.length:
            break
        batches //= 2
    while recipe.ordered and down * batches * batch > CHUNK:
        batches //= 2
    while down * batches * batch < min(g.length, shortest_piece(problem)):
        if recipe.ordered and batches >= 1 << STACK_LEVELS:
            down *= 2
        else:
            batches *= 2

    piece, across = down * batches * batch, min(threads // down, packs)
    narrow = g.inner * problem.element_size < _CACHE_LINE_BYTES and not recipe.indexed
    variant = Columns(
        recipe, access, _column_store(problem, access, width, piece), batch, batches == 1, narrow
    )
    shared_bytes = across * down * thread_bytes if down > 1 else 0
    blocks = ceil_div(packs, across)
    return Cover(
        _name("columns", access), variant, (across, down, 1), shared_bytes, piece, blocks, 1, per_outer
    )


def cover(problem: ReduceProblem, card: Card) -> Cover:
    return (_cover_rows if problem.geometry.reduce_stride == 1 else _cover_columns)(problem, card)
