"""How a kernel family divides a reduction among blocks. The kernels' headers say what each needs."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch_reduce_ops._backends.cuda import tuning
from torch_reduce_ops._backends.cuda.launch import small_divisor, staging_pitch
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two, round_up

from ..problem import ReduceProblem
from .params import ReduceKernel, Staging

SLICE_BYTES = 32
SHORT_COLUMN = 4

_MOST_SUBTREES = 256
"""Of one row, that a block finishes in shared memory."""


class Schedule(NamedTuple):
    """A task is one split of one of the `groups` of rows."""

    kernel: ReduceKernel
    block: tuple[int, ...]
    shared_bytes: int
    split_length: int
    groups: int
    params: Any = ()  # The family's own.
    tasks_per_block: int = 1
    cluster_blocks: int = 1  # For each task.
    rows_first: bool = True
    padding: int = 0  # Elements that a row gains because its runs are padded.


def in_slices(split_bytes: int) -> tuple[int, int]:
    """The slices in a subtree, and in a split once it is rounded up to whole subtrees."""
    slices = ceil_div(split_bytes, SLICE_BYTES)
    per_subtree = next_power_of_two(ceil_div(slices, _MOST_SUBTREES))
    return per_subtree, round_up(slices, per_subtree)


def staged_ranges(count: int, range_bytes: int, stride_bytes: int, threads: int) -> Staging:
    pitch = staging_pitch(range_bytes, stride_bytes)
    vectors = ceil_div(range_bytes + VECTOR_BYTES - 1, VECTOR_BYTES)

    def steps(per_range: int) -> int:
        return ceil_div(vectors, per_range) * (ceil_div(count, threads // per_range) + 1)

    fewest = ceil_div(vectors, threads)
    per_range = min((ceil_div(vectors, fewest + more) for more in range(tuning.PASSES_TRIED)), key=steps)
    return Staging(round_up(count * pitch, VECTOR_BYTES) + VECTOR_BYTES, pitch, small_divisor(per_range))


def with_gaps(size: int) -> int:
    """The largest stride at which things of this size may as well be copied with what lies between."""
    return int(size * (1 + tuning.MOST_WASTED_SHARE))


def writes_densely(problem: ReduceProblem) -> bool:
    """Whether row r's result goes to out[r], in the dtype that its kernel was compiled for."""
    recipe = problem.recipe
    return problem.geometry.has_dense_results and not (recipe.ordered and recipe.result != recipe.element)


def enough_blocks(gpu: DeviceInfo) -> int:
    return gpu.multiprocessors * tuning.BLOCKS_PER_MULTIPROCESSOR
