"""How each family of reduction kernels covers a problem."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.gpu import MAX_SHARED_BYTES, WARP, DeviceInfo, accumulator_bytes
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import shortest_split
from . import tuning
from .variants import (
    STACK_LEVELS,
    VECTORS_PER_LANE,
    Access,
    Columns,
    LongRows,
    ShortRows,
    Store,
    TinyRows,
    Variant,
)

_CACHE_LINE_BYTES = 128
_MOST_TINY_UNITS = 4


class Schedule(NamedTuple):
    """A launch over `n` splits of each row has ceil(n * tasks_per_split / tasks_per_block) blocks."""

    name: str
    variant: Variant
    block: tuple[int, int, int]
    shared_bytes: int
    split_length: int
    tasks_per_split: int
    tasks_per_block: int = 1
    per_outer: int = 1


def _enough_blocks(gpu: DeviceInfo) -> int:
    return gpu.multiprocessors * tuning.BLOCKS_PER_MULTIPROCESSOR


def _whole_rows(problem: ReduceProblem, name: str, variant: Variant, lanes: int, rows_each: int) -> Schedule:
    g, groups = problem.geometry, tuning.ROW_THREADS // lanes
    blocks = ceil_div(g.inner, groups * rows_each)
    return Schedule(name, variant, (lanes, groups, 1), 0, g.length, g.outer * blocks, per_outer=blocks)


def _tiny_rows(problem: ReduceProblem, unit_bytes: int, units: int) -> Schedule:
    units = 1 if units == 1 else _MOST_TINY_UNITS
    rows = max(1, min(tuning.TINY_ROWS_PER_THREAD, tuning.TINY_BYTES_PER_THREAD // (unit_bytes * units)))
    return _whole_rows(problem, "tiny_rows", TinyRows(problem.recipe, unit_bytes, units, rows), 1, rows)


def _row_split_length(problem: ReduceProblem, gpu: DeviceInfo) -> int:
    g, size = problem.geometry, problem.element_size
    if g.length * size <= tuning.LONGEST_UNSPLIT_BYTES:
        return g.length
    split = CHUNK if problem.recipe.ordered else tuning.UNORDERED_SPLIT_BYTES // size
    while (
        split * size > tuning.SHORTEST_SPLIT_BYTES
        and g.rows * ceil_div(g.length, split) < gpu.multiprocessors
    ):
        split //= 2
    return min(split, g.length)


def _long_rows(problem: ReduceProblem, gpu: DeviceInfo, access: Access) -> Schedule:
    g, recipe = problem.geometry, problem.recipe
    split = _row_split_length(problem, gpu)
    lanes_wanted = ceil_div(split * problem.element_size, VECTOR_BYTES * VECTORS_PER_LANE)
    lanes = min(WARP, next_power_of_two(lanes_wanted))
    tiles = ceil_div(lanes_wanted, lanes)
    # As few rounds as the block's warps allow, and no more warps than fill those rounds.
    rounds = max(ceil_div(tiles, tuning.ROW_THREADS // WARP), min(tiles, tuning.TILES_PER_WARP))
    groups = ceil_div(tiles, rounds)
    items = max(1, tuning.ROW_THREADS // (lanes * groups))
    while items > 1 and items * lanes > WARP and g.rows < items * gpu.multiprocessors:
        items //= 2
    shared_bytes = items * (tiles if recipe.ordered else groups) * accumulator_bytes(recipe)
    variant = LongRows(recipe, access, g.runs > 1, rounds == 1)
    return Schedule(
        _name("long_rows", access), variant, (lanes, items, groups), shared_bytes, split, g.rows, items
    )


def _name(family: str, access: Access) -> str:
    return family if access is Access.ALIGNED else f"{family}_{access.name.lower()}"


def _schedule_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    g, row_bytes = problem.geometry, problem.geometry.length * problem.element_size
    steps = g.run_length, g.run_stride, g.inner_stride, g.outer_stride
    unit_bytes = next(n for n in (16, 8, 4, 2, 1) if problem.aligned(*steps, to=n))
    if g.runs > 1:
        return _long_rows(problem, gpu, Access.ALIGNED if unit_bytes == VECTOR_BYTES else Access.ELEMENTS)
    access = {16: Access.ALIGNED, 8: Access.HALVES}.get(unit_bytes, Access.SHIFTED)
    vectors = ceil_div(row_bytes, VECTOR_BYTES)
    if vectors > tuning.SHORT_ROW_VECTORS or (g.outer > 1 and g.inner < tuning.FEWEST_SHORT_ROWS):
        return _long_rows(problem, gpu, access)
    if row_bytes <= unit_bytes * (1 if access is Access.ALIGNED else _MOST_TINY_UNITS):
        return _tiny_rows(problem, unit_bytes, row_bytes // unit_bytes)
    variant = ShortRows(problem.recipe, access, tuning.SHORT_ROWS_PER_GROUP)
    name = _name("short_rows", access)
    return _whole_rows(problem, name, variant, next_power_of_two(vectors), variant.rows_per_group)


def _column_access(problem: ReduceProblem) -> Access:
    g, size = problem.geometry, problem.element_size
    if g.inner_stride != 1 or g.inner * size < VECTOR_BYTES:
        return Access.ELEMENTS
    if problem.aligned(g.inner, g.reduce_stride, g.outer_stride):
        return Access.ALIGNED
    return Access.SHIFTED if size < 8 else Access.ELEMENTS


def _column_store(problem: ReduceProblem, access: Access, width: int, split: int) -> Store:
    g, size = problem.geometry, problem.recipe.result.itemsize
    if split < g.length:
        return Store.PARTIALS
    unit = min(VECTOR_BYTES, width * size)
    aligned = problem.out_misalignment % unit == 0 and g.out_outer_stride * size % unit == 0
    return (
        Store.VECTORS if access is Access.ALIGNED and g.out_inner_stride == 1 and aligned else Store.ELEMENTS
    )


def _schedule_columns(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    g, recipe, access = problem.geometry, problem.recipe, _column_access(problem)
    width = 1 if access is Access.ELEMENTS else VECTOR_BYTES // problem.element_size
    batch = tuning.COLUMN_BATCH_ROWS // (2 if access is Access.SHIFTED else 1)
    per_outer = ceil_div(g.inner, width)
    vectors, thread_bytes = g.outer * per_outer, width * accumulator_bytes(recipe)
    threads = tuning.COLUMN_THREADS
    while threads * thread_bytes > MAX_SHARED_BYTES:
        threads //= 2

    all_batches = next_power_of_two(ceil_div(g.length, batch))
    batches = min(tuning.COLUMN_BATCHES, all_batches)
    narrowest = min(tuning.COLUMN_VECTORS, next_power_of_two(vectors), threads)
    down = min(all_batches // batches, threads // narrowest)

    # With too few blocks to go round, more threads go down each column, and then splits shrink.
    while batches > 1:
        split = down * batches * batch
        if ceil_div(vectors, threads // down) * ceil_div(g.length, split) >= _enough_blocks(gpu):
            break
        if threads // down > min(_CACHE_LINE_BYTES // VECTOR_BYTES, narrowest):
            down *= 2
        elif split >= g.length:
            break
        batches //= 2
    while recipe.ordered and down * batches * batch > CHUNK:
        batches //= 2
    while down * batches * batch < min(g.length, shortest_split(problem)):
        if recipe.ordered and batches >= 1 << STACK_LEVELS:
            down *= 2
        else:
            batches *= 2

    split, across = down * batches * batch, min(threads // down, vectors)
    narrow = g.inner * problem.element_size < _CACHE_LINE_BYTES and not recipe.indexed
    variant = Columns(
        recipe, access, _column_store(problem, access, width, split), batch, batches == 1, narrow
    )
    shared_bytes = across * down * thread_bytes if down > 1 else 0
    blocks = ceil_div(vectors, across)
    return Schedule(
        _name("columns", access), variant, (across, down, 1), shared_bytes, split, blocks, 1, per_outer
    )


def schedule(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    return (_schedule_rows if problem.geometry.reduce_stride == 1 else _schedule_columns)(problem, gpu)
