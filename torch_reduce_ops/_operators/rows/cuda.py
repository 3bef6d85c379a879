"""The row operators in CUDA C++, by csrc/cuda/rows/."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cuda import compiled_for, cuda_kernel, tuning
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo, Divisor, divisor
from torch_reduce_ops._backends.native import mirrors, pack
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two, round_up
from torch_reduce_ops._core.recipe import CHUNK

from .plan import transposing
from .problem import Formula, Rows, RowsProblem
from .subtrees import choose_group, chunks_of, summing_subtrees

# As the kernel is compiled.
_MOST_THREADS = 512
_MOST_CLUSTER_BLOCKS = 16
_MOST_CLUSTER_CHUNKS = 32
_LARGEST_GROUP = 64


class RowsKernel(IntEnum):
    ALIGNED = 0
    SHIFTED = 1
    STREAMED = 2


@mirrors("cuda/rows/params.h")
class RowsParams(NamedTuple):
    kernel: RowsKernel
    config: LaunchConfig
    rows: Rows
    group: int


@mirrors("cuda/rows/params.h")
class FoldRowsParams(NamedTuple):
    config: LaunchConfig
    chunks: int
    width: int


@mirrors("cuda/rows/params.h")
class ColumnsParams(NamedTuple):
    config: LaunchConfig
    rows: Rows
    inner: Divisor


def _per_thread(rows: Rows) -> int:
    """Elements, as the kernel is compiled."""
    if rows.places.grad >= 0:
        return 16
    keeps_no_floats = not rows.backward and rows.formula in (
        Formula.LOG_SOFTMAX,
        Formula.LOGSUMEXP,
        Formula.CROSS_ENTROPY,
    )
    return 128 // rows.element.itemsize if keeps_no_floats else 32


def plan_launch(problem: RowsProblem, gpu: DeviceInfo) -> RowsParams:
    rows, per_thread = problem.rows, _per_thread(problem.rows)
    # A short row's lanes still cover whole sectors.
    threads = max(ceil_div(rows.length, per_thread), min(ceil_div(rows.length, 32), 4))
    most_blocks = min(gpu.cluster_blocks, _MOST_CLUSTER_BLOCKS)
    if threads > most_blocks * _MOST_THREADS or rows.length > _MOST_CLUSTER_CHUNKS * CHUNK:
        return RowsParams(
            RowsKernel.STREAMED, launch_config(gpu, rows.count, (CHUNK // per_thread,)), rows, 1
        )
    kernel = RowsKernel.ALIGNED if problem.aligned else RowsKernel.SHIFTED
    blocks = (
        1 if threads <= _MOST_THREADS else min(most_blocks, ceil_div(threads, tuning.ROW_CLUSTER_THREADS))
    )
    threads = next_power_of_two(threads) if threads <= WARP else round_up(ceil_div(threads, blocks), WARP)
    per_block = max(1, tuning.SMALL_BLOCK // threads)
    at_once = gpu.multiprocessors * (_MOST_THREADS // (threads * per_block)) * per_block
    # A cluster's barriers serve one row.
    group = choose_group(rows, _LARGEST_GROUP if blocks == 1 else 1, at_once)
    grid = ceil_div(rows.count, per_block * group) * blocks
    return RowsParams(
        kernel, launch_config(gpu, grid, (threads, per_block), cluster_blocks=blocks), rows, group
    )


def plan_columns(rows: Rows, gpu: DeviceInfo) -> ColumnsParams | None:
    """None if a block cannot hold enough of them."""
    down = ceil_div(rows.length, 16 if rows.places.grad >= 0 else 32)
    widest = _MOST_THREADS // next_power_of_two(down)
    if widest < tuning.FEWEST_ROW_COLUMNS or rows.inner >= 1 << 32:
        return None
    across = max(widest // 2, min(widest, WARP))  # Smaller blocks, while a warp's loads stay side by side.
    block = across, round_up(down, ceil_div(WARP, across))
    return ColumnsParams(launch_config(gpu, ceil_div(rows.count, across), block), rows, divisor(rows.inner))


def plan(problem: RowsProblem) -> Kernel:
    device, gpu = problem.device, compiled_for(problem.device)
    if problem.rows.inner > 1:
        if columns := plan_columns(problem.rows, gpu):
            return cuda_kernel("fused (columns)", device, "row_columns", [pack(columns)])
        return transposing(plan, problem)
    params = plan_launch(problem, gpu)
    name = params.kernel.name.lower() + ", in a cluster" * (params.config.cluster_blocks > 1)
    kernel = cuda_kernel(f"fused ({name})", device, "rows", [pack(params)])
    if not problem.rows.parameter_grads:
        return kernel
    chunks, width = chunks_of(problem.rows)
    config = launch_config(gpu, ceil_div(width, tuning.SMALL_BLOCK), (tuning.SMALL_BLOCK,))
    fold = cuda_kernel("fold", device, "fold_rows", [pack(FoldRowsParams(config, chunks, width))])
    return summing_subtrees("cuda", kernel, problem.rows, params.group, fold.run)
