"""Schedules a reduction along the fastest dim."""

from __future__ import annotations

from torch_reduce_ops._backends.cuda import tuning
from torch_reduce_ops._backends.cuda.launch import small_divisor
from torch_reduce_ops._backends.gpu import MAX_THREADS, WARP, DeviceInfo, accumulator_bytes, divisor
from torch_reduce_ops._core.geometry import (
    VECTOR_BYTES,
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import shortest_split
from .params import FewRowsParams, ReduceKernel, ShiftedRowsParams, Slices, TinyRowsParams
from .schedule import SLICE_BYTES, Schedule, enough_blocks, in_slices
from .staged_runs import schedule_staged_runs

# As the kernels are compiled.
_VECTORS_PER_LANE = 4
_ROWS_PER_GROUP = 4
_FEW_ROWS_VECTORS = 2
_MOST_FEW_ROWS_THREADS = 1024
_MOST_BLOCK_Z = 64
_LONGEST_TINY_ROW_BYTES = 64
_CLUSTER_TILE_BYTES = 4096
_MOST_CLUSTER_BLOCKS = 8
_MOST_CLUSTER_WARPS = 32
_SLICES_IN_FLIGHT = 2


def _tiny_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    g = problem.geometry
    stride = g.inner_stride * problem.element_size
    per_thread = min(
        ceil_div(tuning.TINY_TILE_BYTES, stride * MAX_THREADS),
        g.rows // (MAX_THREADS * tuning.TINY_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors),
    )
    rows = MAX_THREADS * max(per_thread, 1)
    # A thread reads whole words from its row's start, perhaps far past its end.
    shared_bytes = rows * stride + _LONGEST_TINY_ROW_BYTES + 2 * VECTOR_BYTES
    return Schedule(
        ReduceKernel.TINY_ROWS,
        (MAX_THREADS,),
        shared_bytes,
        g.length,
        ceil_div(g.rows, rows),
        TinyRowsParams(rows),
    )


def _short_rows(problem: ReduceProblem, vectors: int) -> Schedule:
    lanes, g = next_power_of_two(vectors), problem.geometry
    block = lanes, WARP // lanes, MAX_THREADS // WARP
    rows = MAX_THREADS // lanes * _ROWS_PER_GROUP
    return Schedule(ReduceKernel.SHORT_ROWS, block, 0, g.length, ceil_div(g.rows, rows))


def _few_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    g, size = problem.geometry, problem.element_size
    threads = round_up(ceil_div(g.length * size, _FEW_ROWS_VECTORS * VECTOR_BYTES), WARP)
    few = g.rows * max(threads, tuning.SMALL_BLOCK) <= tuning.ONE_WAVE_THREADS * gpu.multiprocessors
    if not (few and g.outer == 1 and g.has_dense_results and threads <= _MOST_FEW_ROWS_THREADS):
        return None
    params = FewRowsParams(g.length, g.inner_stride * size, problem.recipe)
    return Schedule(ReduceKernel.FEW_ROWS, (threads,), 0, g.length, g.rows, params)


def _split_to_fill(problem: ReduceProblem, gpu: DeviceInfo, split: int) -> int:
    """`split`, halved while there would be too few blocks."""
    g = problem.geometry
    while (
        split * problem.element_size > tuning.SHORTEST_SPLIT_BYTES
        and g.rows * ceil_div(g.length, split) < enough_blocks(gpu) // 2
    ):
        split //= 2
    return split


def _long_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    g, size, ordered = problem.geometry, problem.element_size, problem.recipe.ordered
    split = g.length
    if split * size > (tuning.WHOLE_ROW_BYTES if g.rows >= enough_blocks(gpu) else tuning.UNSPLIT_BYTES):
        split = min(CHUNK if ordered else g.length, tuning.SPLIT_BYTES // size)
        split = _split_to_fill(problem, gpu, split)
    vectors = ceil_div(split * size, VECTOR_BYTES)
    lanes = min(WARP, next_power_of_two(ceil_div(vectors, _VECTORS_PER_LANE)))
    tiles = ceil_div(vectors, lanes * _VECTORS_PER_LANE)
    threads = (
        tuning.INDEXED_ROW_THREADS if problem.recipe.indexed and g.rows >= enough_blocks(gpu) else MAX_THREADS
    )
    # As few rounds as the block's warps allow, and no more warps than fill those rounds.
    groups = ceil_div(tiles, ceil_div(tiles, threads // WARP))
    tasks = min(_MOST_BLOCK_Z, max(1, threads // (lanes * groups)))
    shared_bytes = tasks * (tiles if ordered else groups) * accumulator_bytes(problem.recipe)
    block = lanes, groups, tasks
    return Schedule(
        ReduceKernel.LONG_ROWS, block, shared_bytes, split, g.rows, tasks_per_block=tasks, rows_first=False
    )


def _cluster_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    g, row_bytes = problem.geometry, problem.geometry.length * problem.element_size
    one_block_will_do = g.rows >= enough_blocks(gpu) and row_bytes <= tuning.WHOLE_ROW_BYTES
    if gpu.cluster_blocks < 2 or row_bytes <= tuning.CLUSTER_ROW_BYTES or one_block_will_do:
        return None
    tiles = ceil_div(row_bytes, _CLUSTER_TILE_BYTES)
    to_fill = previous_power_of_two(tuning.CLUSTER_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // g.rows)
    to_cover = next_power_of_two(ceil_div(tiles, tuning.CLUSTER_WARPS))
    blocks = min(_MOST_CLUSTER_BLOCKS, gpu.cluster_blocks, max(2, to_fill, to_cover))
    if tiles > blocks * _MOST_CLUSTER_WARPS // 2:
        # So large a block needs a multiprocessor to itself, and not all of those can join a cluster.
        blocks = min(blocks, int(gpu.multiprocessors * tuning.CLUSTERED_SHARE) // g.rows)
    if tiles > blocks * _MOST_CLUSTER_WARPS:
        return None
    warps = ceil_div(tiles, blocks)
    shared_bytes = 2 * tiles * accumulator_bytes(problem.recipe)
    return Schedule(
        ReduceKernel.CLUSTER_ROWS, (warps * WARP,), shared_bytes, g.length, g.rows, cluster_blocks=blocks
    )


def _shifted_split(problem: ReduceProblem, gpu: DeviceInfo, length: int) -> int:
    size, ordered = problem.element_size, problem.recipe.ordered
    if length <= (CHUNK if ordered else tuning.UNSPLIT_BYTES // size):
        return length
    split = tuning.SHIFTED_SPLIT_BYTES // size
    split = _split_to_fill(problem, gpu, min(split, CHUNK) if ordered else split)
    return max(split, shortest_split(problem))


def _shifted_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    g, recipe = problem.geometry, problem.recipe
    per_slice = SLICE_BYTES // problem.element_size
    pads_runs = g.runs > 1 and not recipe.ordered and not recipe.indexed
    padded_run = round_up(g.run_length, per_slice) if pads_runs else g.run_length
    split = _shifted_split(problem, gpu, g.runs * padded_run)
    lanes, per_row = in_slices(split * problem.element_size)
    most_threads = MAX_THREADS if split >= g.length else tuning.SMALL_BLOCK

    def threads_for(rows: int) -> int:
        """No more than fill the fewest rounds."""
        busy = ceil_div(rows * per_row, _SLICES_IN_FLIGHT)
        return round_up(ceil_div(busy, ceil_div(busy, most_threads)), WARP)

    def busy_share(rows: int) -> float:
        return rows * per_row / round_up(rows * per_row, threads_for(rows) * _SLICES_IN_FLIGHT)

    # The smallest block that is worth its start, and that few lanes idle in.
    fewest = min(g.rows, max(1, tuning.SHIFTED_TILE_BYTES // SLICE_BYTES // per_row))
    most = min(
        g.rows // enough_blocks(gpu), tuning.SHIFTED_ROUNDS * MAX_THREADS * _SLICES_IN_FLIGHT // per_row
    )
    rows = next((rows for rows in range(fewest, most + 1) if busy_share(rows) >= tuning.BUSY_SHARE), fewest)
    tail_bytes = (g.run_length if pads_runs else g.length) % per_slice * problem.element_size
    tail_mask = tuple(((1 << 8 * tail_bytes) - 1) >> start for start in range(0, 8 * SLICE_BYTES, 64))
    return Schedule(
        ReduceKernel.ROWS_IN_RUNS if g.runs > 1 else ReduceKernel.SHIFTED_ROWS,
        (threads_for(rows),),
        rows * per_row // lanes * accumulator_bytes(problem.recipe),
        split,
        ceil_div(g.rows, rows),
        ShiftedRowsParams(Slices(rows, small_divisor(per_row), lanes), divisor(padded_run), tail_mask),
        rows_first=g.runs > 1,
        padding=g.runs * padded_run - g.length,
    )


def schedule_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    g, size = problem.geometry, problem.element_size
    row_bytes, stride = g.length * size, g.inner_stride * size
    if g.runs == 1 and problem.aligned(g.length, g.inner_stride, g.outer_stride):
        if row_bytes <= (
            tuning.INDEXED_SHORT_ROW_BYTES if problem.recipe.indexed else tuning.SHORT_ROW_BYTES
        ):
            return _short_rows(problem, row_bytes // VECTOR_BYTES)
        return _few_rows(problem, gpu) or _cluster_rows(problem, gpu) or _long_rows(problem, gpu)
    # Rows a multiple of 32 bytes apart would share a few banks of shared memory.
    if g.runs == g.outer == 1 and max(row_bytes, stride) <= _LONGEST_TINY_ROW_BYTES and stride % 32:
        return _tiny_rows(problem, gpu)
    return schedule_staged_runs(problem, gpu) or _shifted_rows(problem, gpu)
