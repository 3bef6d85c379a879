"""`Schedule`, which says how a CUDA kernel divides a reduction among blocks, and helpers for making one.

A *row* is the elements that are reduced to one result, and a *run* is a contiguous part of a row. A *split*
is the part of a long row that one block takes. A *family* is a kernel for one sort of layout.

A problem's *recipe* gives its dtypes and its arithmetic, and its *geometry* is its layout (../problem.py).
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
    groups: int  # How many groups the rows are divided into. A group may be a single row.
    params: Any = ()  # The family's own struct from params.py, if it has one.
    tasks_per_block: int = 1
    cluster_blocks: int = 1  # The blocks that share each task.
    # If true, consecutive blocks take the same split of different rows, and otherwise consecutive splits of
    # the same rows.
    rows_first: bool = True
    padding: int = 0  # The elements that a row gains because its runs are padded.


Family = Callable[[ReduceProblem, DeviceInfo], Schedule | None]
"""Returns a family's schedule for a problem, or None if it cannot run it or a later family is faster."""


def staged_ranges(count: int, range_bytes: int, stride_bytes: int, threads: int) -> Staging:
    """Plans how a block of `threads` copies `count` byte ranges, `stride_bytes` apart, to shared memory.

    A group of threads copies each range, in 16-byte vectors. A few sizes for that group are compared, and the
    one that needs the fewest loop iterations is taken.
    """
    pitch = staging_pitch(range_bytes, stride_bytes)
    vectors = ceil_div(range_bytes + VECTOR_BYTES - 1, VECTOR_BYTES)

    def steps(threads_per_range: int) -> int:
        return ceil_div(vectors, threads_per_range) * (ceil_div(count, threads // threads_per_range) + 1)

    fewest_passes = ceil_div(vectors, threads)
    best = min((ceil_div(vectors, fewest_passes + more) for more in range(tuning.PASSES_TRIED)), key=steps)
    return Staging(round_up(count * pitch, VECTOR_BYTES) + VECTOR_BYTES, pitch, small_divisor(best))


def even_share(count: int, most: int) -> int:
    """Returns the size of each part, if `count` is cut evenly into the fewest parts of at most `most`.

    For example, `even_share(9, 8)` is 5: two parts of up to 5, instead of one of 8 and one of 1.
    """
    return ceil_div(count, ceil_div(count, most))


def max_merged_stride(size: int) -> int:
    """Returns the largest stride at which ranges of this size are copied as one, gaps included."""
    return int(size * (1 + tuning.MOST_WASTED_SHARE))


def writes_densely(problem: ReduceProblem) -> bool:
    """Returns whether row r's result goes to out[r], in the dtype that its kernel was compiled for.

    A kernel for a float sum or product is compiled to write the dtype that it reads.
    """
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
