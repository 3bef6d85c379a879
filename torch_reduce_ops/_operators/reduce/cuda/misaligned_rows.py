"""Schedules the CUDA reduction kernels for rows that are not aligned to 16 bytes, or that have several runs.

A *row* is the elements that are reduced to one result, and here it lies along the fastest dim. A *run* is a
contiguous part of a row. A *split* is the part of a long row that one block takes. A *slice* is 32 bytes,
counted from the row's start, that one thread reduces. A *subtree* is an aligned group of slices whose count
is a power of two. To *stage* data is to copy it to shared memory.

A problem's *recipe* gives its dtypes and its arithmetic, and its *geometry* is its layout (../problem.py). An
*ordered* recipe, which is a float sum or product, is added as one binary tree per CHUNK elements, so its
splits may not cross chunks. An *indexed* one is argmax or argmin.

`tiny_rows` and `shifted_rows` return a Schedule (schedule.py) for the kernel in the header of that name in
csrc/cuda/reduce/, or None to leave the problem to another kernel.
"""

from __future__ import annotations

from torch_reduce_ops._backends.cuda.launch import small_divisor
from torch_reduce_ops._backends.gpu import MAX_THREADS, WARP, DeviceInfo, accumulator_bytes, divisor
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two, round_up
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import shortest_split
from . import tuning
from .params import ReduceKernel, ShiftedRowsParams, Slices, TinyRowsParams
from .schedule import Schedule, enough_blocks, even_share, max_merged_stride, split_to_fill

# These must match the kernels as they are compiled.
_LONGEST_TINY_ROW_BYTES = 64
_SLICE_BYTES = 32
_SLICES_IN_FLIGHT = 2
_MOST_SUBTREES = 256  # The most totals per row that a block combines in shared memory.


def tiny_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    """Gives each thread whole rows from shared memory, if they are tiny and closely packed."""
    geometry = problem.geometry
    row_bytes = geometry.length * problem.element_size
    stride_bytes = geometry.inner_stride * problem.element_size
    is_tiny = geometry.runs == geometry.outer == 1 and max(row_bytes, stride_bytes) <= _LONGEST_TINY_ROW_BYTES
    # Rows that lie a multiple of 32 bytes apart would share a few banks of shared memory.
    if not is_tiny or stride_bytes % 32 == 0:
        return None
    rows_per_thread = min(
        ceil_div(tuning.TINY_TILE_BYTES, stride_bytes * MAX_THREADS),
        geometry.rows // (MAX_THREADS * tuning.TINY_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors),
    )
    rows = MAX_THREADS * max(rows_per_thread, 1)
    # A thread reads whole words from its row's start, perhaps far past its end.
    shared_bytes = rows * stride_bytes + _LONGEST_TINY_ROW_BYTES + 2 * VECTOR_BYTES
    groups, params = ceil_div(geometry.rows, rows), TinyRowsParams(rows)
    return Schedule(
        ReduceKernel.TINY_ROWS,
        block=(MAX_THREADS,),
        shared_bytes=shared_bytes,
        split_length=geometry.length,
        groups=groups,
        params=params,
    )


def _count_slices(split_bytes: int) -> tuple[int, int]:
    """Returns the slices in a subtree, and those in a split once it is rounded up to whole subtrees.

    For example, 20000 bytes are 625 slices. At most 256 subtrees need 4 slices each, so this returns (4,
    628).
    """
    slices = ceil_div(split_bytes, _SLICE_BYTES)
    per_subtree = next_power_of_two(ceil_div(slices, _MOST_SUBTREES))
    return per_subtree, round_up(slices, per_subtree)


def many_slices_cross(problem: ReduceProblem, gpu: DeviceInfo) -> bool:
    """Returns whether `shifted_rows` would be slow, because many ordered slices cross between short runs."""
    geometry = problem.geometry
    run_bytes = geometry.run_length * problem.element_size
    slices_cross = geometry.runs > 1 and run_bytes % _SLICE_BYTES != 0 and run_bytes <= tuning.SHORT_RUN_BYTES
    if not (slices_cross and problem.recipe.ordered and geometry.outer == 1):
        return False
    rows_are_close = geometry.inner_stride <= max_merged_stride(geometry.run_length)
    rows = max(1, geometry.rows // tuning.GROUPS_OF_CLOSE_ROWS) if rows_are_close else 1
    is_small = problem.input_bytes < enough_blocks(gpu) * tuning.SMALL_INPUT_BYTES_PER_BLOCK
    least_bytes = tuning.MANY_RUNS_BYTES // 2 if is_small else tuning.MANY_RUNS_BYTES
    return rows * geometry.runs * run_bytes >= least_bytes


def shifted_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    """Gives a block one split of several rows, whose slices its threads take in turn."""
    geometry, recipe, element_bytes = problem.geometry, problem.recipe, problem.element_size
    slice_length, in_runs = _SLICE_BYTES // element_bytes, geometry.runs > 1
    # Where neither order nor index matters, each run is padded to whole slices.
    pads_runs = in_runs and not recipe.ordered and not recipe.indexed
    padded_run = round_up(geometry.run_length, slice_length) if pads_runs else geometry.run_length
    split_length = geometry.runs * padded_run
    if split_length > (CHUNK if recipe.ordered else tuning.UNSPLIT_BYTES // element_bytes):
        longest = tuning.SHIFTED_SPLIT_BYTES // element_bytes
        split_length = split_to_fill(problem, gpu, min(longest, CHUNK) if recipe.ordered else longest)
        split_length = max(split_length, shortest_split(problem))
    per_subtree, per_row = _count_slices(split_length * element_bytes)
    most_threads = MAX_THREADS if split_length >= geometry.length else tuning.SMALL_BLOCK_THREADS

    def threads_for(rows: int) -> int:
        """Returns the fewest threads that take this many rows in the fewest rounds."""
        return round_up(even_share(ceil_div(rows * per_row, _SLICES_IN_FLIGHT), most_threads), WARP)

    def keeps_lanes_busy(rows: int) -> bool:
        slots = round_up(rows * per_row, threads_for(rows) * _SLICES_IN_FLIGHT)
        return rows * per_row / slots >= tuning.BUSY_SHARE

    # A block takes the fewest rows that repay the cost of starting it, and that leave few lanes idle.
    fewest_rows = min(geometry.rows, max(1, tuning.SHIFTED_TILE_BYTES // _SLICE_BYTES // per_row))
    most_slices = tuning.SHIFTED_ROUNDS * MAX_THREADS * _SLICES_IN_FLIGHT
    most_rows = min(geometry.rows // enough_blocks(gpu), most_slices // per_row)
    rows = next(filter(keeps_lanes_busy, range(fewest_rows, most_rows + 1)), fewest_rows)

    # The mask selects the valid bits of an incomplete last slice, as four 64-bit words. For example, 11
    # float32 elements leave 12 bytes in their last slice, so the low 96 bits are set.
    tail_bytes = (geometry.run_length if pads_runs else geometry.length) % slice_length * element_bytes
    tail_mask = tuple(((1 << 8 * tail_bytes) - 1) >> bit for bit in range(0, 8 * _SLICE_BYTES, 64))
    slices = Slices(rows, small_divisor(per_row), per_subtree)
    return Schedule(
        kernel=ReduceKernel.ROWS_IN_RUNS if in_runs else ReduceKernel.SHIFTED_ROWS,
        block=(threads_for(rows),),
        shared_bytes=rows * per_row // per_subtree * accumulator_bytes(recipe),
        split_length=split_length,
        groups=ceil_div(geometry.rows, rows),
        params=ShiftedRowsParams(slices, divisor(padded_run), tail_mask),
        rows_first=in_runs,
        padding=geometry.runs * padded_run - geometry.length,
    )
