"""Chooses the CuTe kernel that reads a reduction's input, and the block shapes of that kernel and the fold.

A *row* is the elements that are reduced to one result. Rows are indexed by two kept dims, `outer` and
`inner`, and each consists of contiguous *runs*. A long row is cut into *splits*, whose totals, the
*partials*, are combined by the *fold* kernel. An *ordered* reduction, which is a float sum or product, is
added as one binary tree per *chunk* of 8192 elements. A *vector* is 16 bytes, and a *tile* is four vectors
for each lane of a group.

Each kernel's file in kernels/ says how its threads share the work.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cute.launch import LaunchConfig
from torch_reduce_ops._backends.gpu import MAX_SHARED_BYTES, MAX_THREADS, WARP, DeviceInfo, accumulator_bytes
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import shortest_split
from . import tuning, variants
from .variants import Access, Columns, Fold, LongRows, ReduceArguments, ShortRows, Store, TinyRows, Variant

_CACHE_LINE_BYTES = 128
_MOST_LOADS_OF_A_TINY_ROW = 4


class Schedule(NamedTuple):
    """How one kernel covers a problem. A task is a block's work, or for long rows one split of one row.

    A launch over `n` splits of each row has `ceil(n * tasks_per_split / tasks_per_block)` blocks.
    """

    name: str
    variant: Variant
    block: tuple[int, int, int]
    shared_bytes: int
    split_length: int
    tasks_per_split: int
    tasks_per_block: int = 1
    per_outer: int = 1  # Per outer index: the blocks of tiny or short rows, or the vectors of columns.


def _name(kernel: str, access: Access) -> str:
    return kernel if access is Access.ALIGNED else f"{kernel}_{access.name.lower()}"


def _many_rows_per_block(
    problem: ReduceProblem, name: str, variant: Variant, lanes: int, rows_per_group: int
) -> Schedule:
    """Returns the schedule of tiny or short rows, in which a group of `lanes` lanes takes several rows."""
    geometry, groups = problem.geometry, tuning.ROW_THREADS // lanes
    blocks = ceil_div(geometry.inner, groups * rows_per_group)
    return Schedule(name, variant, (lanes, groups, 1), 0, geometry.length, geometry.outer * blocks, 1, blocks)


def _row_split_length(problem: ReduceProblem, gpu: DeviceInfo) -> int:
    rows, length, element_size = problem.geometry.rows, problem.geometry.length, problem.element_size
    if length * element_size <= tuning.LONGEST_UNSPLIT_BYTES:
        return length
    split = CHUNK if problem.recipe.ordered else tuning.UNORDERED_SPLIT_BYTES // element_size
    shortest = tuning.SHORTEST_SPLIT_BYTES // element_size
    while split > shortest and rows * ceil_div(length, split) < gpu.multiprocessors:
        split //= 2
    return min(split, length)


def _long_rows(problem: ReduceProblem, gpu: DeviceInfo, access: Access) -> Schedule:
    rows, recipe, split = problem.geometry.rows, problem.recipe, _row_split_length(problem, gpu)
    wanted_lanes = ceil_div(split * problem.element_size, VECTOR_BYTES * variants.VECTORS_PER_LANE)
    lanes = min(WARP, next_power_of_two(wanted_lanes))
    tiles = ceil_div(wanted_lanes, lanes)
    # The groups of lanes loop over a split's tiles in rounds. More warps hide latency better than a loop
    # does, so use the fewest rounds that a block allows, and then the fewest groups that need no more rounds.
    rounds = ceil_div(tiles, tuning.ROW_THREADS // WARP)
    groups = ceil_div(tiles, rounds)
    # A block takes several splits, unless that would leave multiprocessors idle.
    tasks = max(1, tuning.ROW_THREADS // (lanes * groups))
    while tasks > 1 and tasks * lanes > WARP and rows < tasks * gpu.multiprocessors:
        tasks //= 2
    shared_bytes = tasks * (tiles if recipe.ordered else groups) * accumulator_bytes(recipe)
    variant = LongRows(recipe, access, in_runs=problem.geometry.runs > 1, one_round=rounds == 1)
    name = _name("long_rows", access)
    return Schedule(name, variant, (lanes, tasks, groups), shared_bytes, split, rows, tasks)


def _schedule_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    """Returns the schedule for rows that are contiguous in memory."""
    geometry, row_bytes = problem.geometry, problem.geometry.length * problem.element_size
    steps = geometry.run_length, geometry.run_stride, geometry.inner_stride, geometry.outer_stride
    alignment = next(size for size in (16, 8, 4, 2, 1) if problem.aligned(*steps, to=size))
    if geometry.runs > 1:
        return _long_rows(problem, gpu, Access.ALIGNED if alignment == VECTOR_BYTES else Access.ELEMENTS)
    access = {16: Access.ALIGNED, 8: Access.HALVES}.get(alignment, Access.SHIFTED)
    vectors = ceil_div(row_bytes, VECTOR_BYTES)
    few_rows_per_outer = geometry.outer > 1 and geometry.inner < tuning.FEWEST_SHORT_ROWS
    if vectors > tuning.SHORT_ROW_VECTORS or few_rows_per_outer:
        return _long_rows(problem, gpu, access)
    loads = 1 if row_bytes == alignment or access is Access.ALIGNED else _MOST_LOADS_OF_A_TINY_ROW
    if row_bytes <= loads * alignment:
        rows = max(1, min(tuning.TINY_ROWS_PER_THREAD, tuning.TINY_BYTES_PER_THREAD // (loads * alignment)))
        tiny_rows = TinyRows(problem.recipe, alignment, loads, rows)
        return _many_rows_per_block(problem, "tiny_rows", tiny_rows, 1, rows)
    variant = ShortRows(problem.recipe, access, tuning.SHORT_ROWS_PER_GROUP)
    lanes = next_power_of_two(vectors)
    return _many_rows_per_block(problem, _name("short_rows", access), variant, lanes, variant.rows_per_group)


def _column_access(problem: ReduceProblem) -> Access:
    geometry = problem.geometry
    if geometry.inner_stride != 1 or geometry.inner * problem.element_size < VECTOR_BYTES:
        return Access.ELEMENTS
    if problem.aligned(geometry.inner, geometry.reduce_stride, geometry.outer_stride):
        return Access.ALIGNED
    return Access.SHIFTED if problem.element_size < 8 else Access.ELEMENTS


def _column_store(problem: ReduceProblem, access: Access, width: int, split: int) -> Store:
    geometry, size = problem.geometry, problem.recipe.result.itemsize
    if split < geometry.length:
        return Store.PARTIALS
    store_bytes = min(VECTOR_BYTES, width * size)
    aligned = problem.out_misalignment % store_bytes == geometry.out_outer_stride * size % store_bytes == 0
    in_vectors = access is Access.ALIGNED and geometry.out_inner_stride == 1 and aligned
    return Store.VECTORS if in_vectors else Store.ELEMENTS


def _schedule_columns(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    """Returns the schedule for rows that are strided, and so lie in memory as the columns of a matrix do.

    A thread takes a vector of `width` columns, and goes down them in `batches` batches of `batch` loads. A
    block is `across` by `down` threads, so a split is `down * batches * batch` long.
    """
    geometry, recipe, access = problem.geometry, problem.recipe, _column_access(problem)
    width = 1 if access is Access.ELEMENTS else VECTOR_BYTES // problem.element_size
    batch = tuning.COLUMN_BATCH_ROWS // (2 if access is Access.SHIFTED else 1)
    vectors_per_outer = ceil_div(geometry.inner, width)
    vectors, thread_bytes = geometry.outer * vectors_per_outer, width * accumulator_bytes(recipe)
    threads = tuning.COLUMN_THREADS
    while threads * thread_bytes > MAX_SHARED_BYTES:
        threads //= 2

    column_batches = next_power_of_two(ceil_div(geometry.length, batch))
    batches = min(tuning.COLUMN_BATCHES, column_batches)
    fewest_across = min(tuning.COLUMN_VECTORS, next_power_of_two(vectors), threads)
    down = min(column_batches // batches, threads // fewest_across)

    # With too few blocks to fill the GPU, more threads go down each column, and then the splits shrink.
    while batches > 1:
        split = down * batches * batch
        blocks = ceil_div(vectors, threads // down) * ceil_div(geometry.length, split)
        if blocks >= gpu.multiprocessors * tuning.BLOCKS_PER_MULTIPROCESSOR:
            break
        if threads // down > min(_CACHE_LINE_BYTES // VECTOR_BYTES, fewest_across):
            down *= 2
        elif split >= geometry.length:
            break
        batches //= 2
    # An ordered split must lie within a chunk, and no split may be so short that its partials are large.
    while recipe.ordered and down * batches * batch > CHUNK:
        batches //= 2
    while down * batches * batch < min(geometry.length, shortest_split(problem)):
        if recipe.ordered and batches >= 1 << variants.STACK_LEVELS:
            down *= 2
        else:
            batches *= 2

    split, across = down * batches * batch, min(threads // down, vectors)
    narrow = geometry.inner * problem.element_size < _CACHE_LINE_BYTES and not recipe.indexed
    store = _column_store(problem, access, width, split)
    variant = Columns(recipe, access, store, batch, one_batch=batches == 1, narrow=narrow)
    shared_bytes = across * down * thread_bytes if down > 1 else 0
    name, blocks = _name("columns", access), ceil_div(vectors, across)
    return Schedule(name, variant, (across, down, 1), shared_bytes, split, blocks, 1, vectors_per_outer)


def schedule(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    return (_schedule_rows if problem.geometry.reduce_stride == 1 else _schedule_columns)(problem, gpu)


def fold_config(fold: Fold, gpu: DeviceInfo, arguments: ReduceArguments) -> LaunchConfig:
    """Returns the fold's launch shape. A row gets up to 256 threads, to load all its partials at once."""
    wanted_threads = next_power_of_two(ceil_div(arguments.phase_splits.value, fold.loads))
    row_threads = min(MAX_THREADS, max(arguments.splits_per_chunk, wanted_threads))
    fills_the_gpu = arguments.rows * row_threads >= MAX_THREADS * gpu.multiprocessors
    block_rows = (MAX_THREADS if fills_the_gpu else max(WARP, row_threads)) // row_threads
    row_slots = row_threads * fold.loads // arguments.splits_per_chunk if fold.recipe.ordered else row_threads
    shared_bytes = block_rows * row_slots * accumulator_bytes(fold.recipe)
    return LaunchConfig(ceil_div(arguments.rows, block_rows), row_threads, block_rows, 1, shared_bytes)
