"""Schedules the CUDA reduction kernels for contiguous rows that start and end at multiples of 16 bytes.

A *row* is the elements that are reduced to one result, and a *vector* is 16 bytes of it. A *tile* is the part
of a row that a warp, or a smaller group of lanes, loads at once. A *split* is a part of a long row whose
total a second launch combines with the others.

A problem's *recipe* gives its dtypes and its arithmetic. An *ordered* recipe, which is a float sum or
product, is added as one tree per CHUNK elements, so its splits may not cross chunks. An *indexed* one is
argmax or argmin. A problem's *geometry* is its layout: `outer * inner` rows of `length` elements, in which
`inner_stride` is the distance in elements between the starts of neighbouring rows.

Each function returns a Schedule (schedule.py) for the kernel in the header of its name in csrc/cuda/reduce/,
or None to leave the problem to another kernel.
"""

from __future__ import annotations

from torch_reduce_ops._backends.gpu import MAX_THREADS, WARP, DeviceInfo, accumulator_bytes
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two, previous_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from . import tuning
from .params import FewRowsParams, ReduceKernel
from .schedule import Schedule, enough_blocks, even_share, split_to_fill

# These must match the kernels as they are compiled, and CUDA's limits.
_SHORT_ROWS_PER_LANE_GROUP = 4
_FEW_ROWS_BYTES_PER_WARP = 2 * WARP * VECTOR_BYTES
_LONG_ROWS_VECTORS_PER_LANE = 4
_CLUSTER_TILE_BYTES = 4096
_MOST_CLUSTER_BLOCKS = 8
_MOST_WARPS = 32
_MOST_BLOCK_Z = 64


def short_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    """Schedules rows of only a few vectors, with one lane per vector."""
    geometry = problem.geometry
    row_bytes = geometry.length * problem.element_size
    if row_bytes > (tuning.INDEXED_SHORT_ROW_BYTES if problem.recipe.indexed else tuning.SHORT_ROW_BYTES):
        return None
    lanes = next_power_of_two(row_bytes // VECTOR_BYTES)
    block = lanes, WARP // lanes, MAX_THREADS // WARP
    blocks = ceil_div(geometry.rows, MAX_THREADS // lanes * _SHORT_ROWS_PER_LANE_GROUP)
    return Schedule(
        ReduceKernel.SHORT_ROWS, block, shared_bytes=0, split_length=geometry.length, groups=blocks
    )


def few_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    """Schedules one block per row, which loads it without a loop, if all those blocks can run at once."""
    geometry = problem.geometry
    warps = ceil_div(geometry.length * problem.element_size, _FEW_ROWS_BYTES_PER_WARP)
    all_threads = geometry.rows * max(warps * WARP, tuning.SMALL_BLOCK_THREADS)
    in_one_wave = all_threads <= tuning.ONE_WAVE_THREADS * gpu.multiprocessors
    # Block r reads at `r * inner_stride`, so `outer` must be 1. It writes out[r], so results must be dense.
    if not (in_one_wave and geometry.outer == 1 and geometry.has_dense_results and warps <= _MOST_WARPS):
        return None
    params = FewRowsParams(geometry.length, geometry.inner_stride * problem.element_size, problem.recipe)
    return Schedule(
        ReduceKernel.FEW_ROWS,
        block=(warps * WARP,),
        shared_bytes=0,
        split_length=geometry.length,
        groups=geometry.rows,
        params=params,
    )


def cluster_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    """Schedules one thread block cluster per row, with one warp per tile, if the rows are long and few."""
    rows, length = problem.geometry.rows, problem.geometry.length
    row_bytes = length * problem.element_size
    one_block_will_do = rows >= enough_blocks(gpu) and row_bytes <= tuning.WHOLE_ROW_BYTES
    # `gpu.cluster_blocks` is the most blocks that a cluster can have. It is 1 on a GPU without clusters.
    if gpu.cluster_blocks < 2 or row_bytes <= tuning.CLUSTER_ROW_BYTES or one_block_will_do:
        return None
    tiles = ceil_div(row_bytes, _CLUSTER_TILE_BYTES)
    to_fill_gpu = previous_power_of_two(
        tuning.CLUSTER_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // rows
    )
    to_cover_row = next_power_of_two(ceil_div(tiles, tuning.CLUSTER_WARPS))
    blocks = min(_MOST_CLUSTER_BLOCKS, gpu.cluster_blocks, max(2, to_fill_gpu, to_cover_row))
    if tiles > blocks * _MOST_WARPS // 2:
        # A block of over 16 warps needs a multiprocessor to itself. Only CLUSTERED_SHARE of the
        # multiprocessors can join clusters, so the blocks of all rows must fit on that many.
        blocks = min(blocks, int(gpu.multiprocessors * tuning.CLUSTERED_SHARE) // rows)
    if tiles > blocks * _MOST_WARPS:
        return None
    block = (ceil_div(tiles, blocks) * WARP,)
    # The first block holds a total per tile, and at most as many again for the trees that combine them.
    shared_bytes = 2 * tiles * accumulator_bytes(problem.recipe)
    return Schedule(
        ReduceKernel.CLUSTER_ROWS,
        block,
        shared_bytes,
        split_length=length,
        groups=rows,
        cluster_blocks=blocks,
    )


def long_rows(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    """Gives each row, or each split of a long one, to groups of lanes that take its tiles in turn."""
    recipe, element_bytes = problem.recipe, problem.element_size
    rows, split_length = problem.geometry.rows, problem.geometry.length
    many_rows = rows >= enough_blocks(gpu)
    if split_length * element_bytes > (tuning.WHOLE_ROW_BYTES if many_rows else tuning.UNSPLIT_BYTES):
        longest = min(CHUNK if recipe.ordered else split_length, tuning.SPLIT_BYTES // element_bytes)
        split_length = split_to_fill(problem, gpu, longest)
    vectors = ceil_div(split_length * element_bytes, VECTOR_BYTES)
    lanes = min(WARP, next_power_of_two(ceil_div(vectors, _LONG_ROWS_VECTORS_PER_LANE)))
    tiles = ceil_div(vectors, lanes * _LONG_ROWS_VECTORS_PER_LANE)
    threads = tuning.INDEXED_ROW_THREADS if recipe.indexed and many_rows else MAX_THREADS
    # The groups of lanes loop over a split's tiles. Use the fewest groups that need no more iterations than
    # all of the block's warps would: 9 tiles take 8 warps two iterations, which 5 groups manage too.
    lane_groups = even_share(tiles, threads // WARP)
    # A task is one split of one row. A block takes several if one leaves threads to spare.
    tasks = min(_MOST_BLOCK_Z, max(1, threads // (lanes * lane_groups)))
    shared_bytes = tasks * (tiles if recipe.ordered else lane_groups) * accumulator_bytes(recipe)
    block = lanes, lane_groups, tasks
    return Schedule(
        ReduceKernel.LONG_ROWS,
        block,
        shared_bytes,
        split_length,
        groups=rows,
        tasks_per_block=tasks,
        rows_first=False,  # Consecutive tasks are consecutive splits of one row.
    )
