"""Schedules the CUDA kernel that reduces a few closely packed columns, such as those of an (n, 3) matrix.

The input is pictured as a batch of matrices, called *outers*, of `length` rows by `inner` columns. Each
column is reduced to one result. A *split* is the range of rows that one block takes. The block *stages* one
split of several outers, by copying it to shared memory as one contiguous range. Each thread then reduces
*subtrees*, which are `depth` consecutive elements of a column, added as a binary tree.

A problem's *recipe* gives its dtypes and its arithmetic, and its *geometry* is its layout (../problem.py).

csrc/cuda/reduce/narrow_columns.cuh is the kernel.
"""

from __future__ import annotations

from torch_reduce_ops._backends.cuda.launch import small_divisor
from torch_reduce_ops._backends.gpu import MAX_THREADS, WARP, DeviceInfo, accumulator_bytes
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
from . import tuning
from .columns import BATCH_ROWS, SHORT_COLUMN, Loads, loads_for
from .params import NarrowColumnsParams, ReduceKernel
from .schedule import Schedule, even_share

NARROW_DEPTH = 32
"""The elements in the kernel's longest subtree, for which it has an unrolled path."""


def _tile_bytes(problem: ReduceProblem) -> int:
    return tuning.NARROW_TILE_BYTES // 2 if problem.recipe.indexed else tuning.NARROW_TILE_BYTES


def is_narrow(problem: ReduceProblem) -> bool:
    """Returns whether the columns are few and packed, and a split of them both fills and fits a block."""
    geometry = problem.geometry
    stride_bytes = geometry.reduce_stride * problem.element_size
    if stride_bytes > tuning.NARROW_ROW_BYTES:
        return False
    split_bytes = min(geometry.length, shortest_split(problem)) * stride_bytes
    # A block takes several outers only if gaps are under half of what it copies.
    outers_are_close = geometry.outer_stride <= 2 * geometry.length * geometry.reduce_stride
    fills_a_block = split_bytes >= tuning.NARROW_LEAST_BYTES or outers_are_close
    is_packed = 0 < (geometry.inner - 1) * geometry.inner_stride < geometry.reduce_stride
    return is_packed and fills_a_block and split_bytes <= _tile_bytes(problem)


def _beats_aligned_vectors(problem: ReduceProblem) -> bool:
    """Returns whether this kernel beats the kernel of columns.py even where that loads aligned vectors."""
    geometry, recipe = problem.geometry, problem.recipe
    if recipe.ordered or (recipe.arithmetic and problem.element_size == 1):
        return geometry.length > tuning.NARROW_ALIGNED_LENGTH
    return geometry.outer > 1 and geometry.length > tuning.NARROW_UNORDERED_LENGTH and not recipe.indexed


def narrow_columns(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    """Schedules narrow columns, unless aligned vectors would read them faster."""
    if not is_narrow(problem) or (
        loads_for(problem) is Loads.ALIGNED and not _beats_aligned_vectors(problem)
    ):
        return None
    geometry, tile_bytes = problem.geometry, _tile_bytes(problem)
    stride_bytes = geometry.reduce_stride * problem.element_size
    longest = min(CHUNK, tile_bytes // stride_bytes)
    split_length = geometry.length if geometry.length <= longest else previous_power_of_two(longest)
    depth = min(NARROW_DEPTH, max(BATCH_ROWS, next_power_of_two(split_length)))
    down, split_bytes = ceil_div(split_length, depth), split_length * stride_bytes

    outers, outer_bytes = 1, geometry.outer_stride * problem.element_size
    if outer_bytes <= 2 * split_bytes:
        most_outers = tile_bytes // 2 // max(outer_bytes, split_bytes)
        outers = max(1, min(most_outers, geometry.outer // gpu.multiprocessors))
    subtrees = outers * down * geometry.inner
    staged_bytes = (outers - 1) * outer_bytes + split_bytes + 3 * VECTOR_BYTES
    is_short = geometry.length <= SHORT_COLUMN
    return Schedule(
        kernel=ReduceKernel.SHORT_NARROW_COLUMNS if is_short else ReduceKernel.NARROW_COLUMNS,
        block=(round_up(even_share(subtrees, MAX_THREADS), WARP),),
        shared_bytes=staged_bytes + (subtrees * accumulator_bytes(problem.recipe) if down > 1 else 0),
        split_length=split_length,
        groups=ceil_div(geometry.outer, outers),
        params=NarrowColumnsParams(outers, small_divisor(geometry.inner), small_divisor(down), depth),
    )
