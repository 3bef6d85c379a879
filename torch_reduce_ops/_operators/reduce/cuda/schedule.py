"""`Schedule`, which says how a family divides a reduction among blocks, and helpers that families share.

csrc/cuda/reduce/params.h defines the terms.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch_reduce_ops._backends.cuda.launch import small_divisor, staging_pitch
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, round_up

from ..problem import ReduceProblem
from . import tuning
from .params import ReduceKernel, Staging


class Schedule(NamedTuple):
    """A family's kernel and its tasks. A task is one split of one group of neighbouring rows."""

    kernel: ReduceKernel
    block: tuple[int, ...]  # The threads along x, y and z.
    shared_bytes: int
    split_length: int  # At least the row's length, if rows are not split.
    groups: int  # Of rows.
    params: Any = ()  # The family's own struct from params.py, if it has one.
    tasks_per_block: int = 1
    cluster_blocks: int = 1  # The blocks that share each task.
    rows_first: bool = True  # Whether neighbouring blocks take other rows, or other splits.
    padding: int = 0  # The elements that a row gains because its runs are padded.


Family = Callable[[ReduceProblem, DeviceInfo], Schedule | None]
"""Returns a family's schedule for a problem, or None if it cannot run it or a later family is faster."""


def staged_ranges(count: int, range_bytes: int, stride_bytes: int, threads: int) -> Staging:
    """Plans how a block copies `count` ranges, which lie `stride_bytes` apart, to shared memory.

    A group of threads copies each range. Of a few sizes for that group, it takes the one with fewest steps.
    """
    pitch = staging_pitch(range_bytes, stride_bytes)
    vectors = ceil_div(range_bytes + VECTOR_BYTES - 1, VECTOR_BYTES)

    def steps(threads_per_range: int) -> int:
        return ceil_div(vectors, threads_per_range) * (ceil_div(count, threads // threads_per_range) + 1)

    fewest_passes = ceil_div(vectors, threads)
    best = min((ceil_div(vectors, fewest_passes + more) for more in range(tuning.PASSES_TRIED)), key=steps)
    return Staging(round_up(count * pitch, VECTOR_BYTES) + VECTOR_BYTES, pitch, small_divisor(best))


def even_share(count: int, most: int) -> int:
    """Returns the size of each part, if `count` is cut evenly into the fewest parts of at most `most`."""
    return ceil_div(count, ceil_div(count, most))


def with_gaps(size: int) -> int:
    """Returns the largest stride at which ranges of this size may as well be copied with their gaps."""
    return int(size * (1 + tuning.MOST_WASTED_SHARE))


def writes_densely(problem: ReduceProblem) -> bool:
    """Returns whether row r's result goes to out[r], in the dtype that its kernel was compiled for."""
    recipe = problem.recipe
    return problem.geometry.has_dense_results and not (recipe.ordered and recipe.result != recipe.element)


def enough_blocks(gpu: DeviceInfo) -> int:
    """Returns how many blocks a launch needs to keep the GPU's memory busy."""
    return gpu.multiprocessors * tuning.BLOCKS_PER_MULTIPROCESSOR


def split_to_fill(problem: ReduceProblem, gpu: DeviceInfo, split_length: int) -> int:
    """Returns `split_length`, halved for as long as it would leave too few blocks."""
    while (
        split_length * problem.element_size > tuning.SHORTEST_SPLIT_BYTES
        and problem.geometry.rows * ceil_div(problem.geometry.length, split_length) < enough_blocks(gpu) // 2
    ):
        split_length //= 2
    return split_length
