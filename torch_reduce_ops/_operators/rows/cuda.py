"""The row operators in CUDA C++, by csrc/cuda/rows/."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cuda import compiled_for, cuda_kernel, tuning
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo
from torch_reduce_ops._backends.native import mirrors, pack
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two, round_up
from torch_reduce_ops._core.recipe import CHUNK

from .problem import Rows, RowsProblem

# As the kernel is compiled.
_MOST_THREADS = 512
_MOST_CLUSTER_BLOCKS = 16


class RowsKernel(IntEnum):
    ALIGNED = 0
    SHIFTED = 1
    STREAMED = 2


@mirrors("cuda/rows/params.h")
class RowsParams(NamedTuple):
    kernel: RowsKernel
    config: LaunchConfig
    rows: Rows


def plan_launch(problem: RowsProblem, gpu: DeviceInfo) -> RowsParams:
    rows = problem.rows
    per_thread = 16 if rows.places.grad >= 0 else 32
    threads = ceil_div(rows.length, per_thread)
    most_blocks = min(gpu.cluster_blocks, _MOST_CLUSTER_BLOCKS)
    if threads > most_blocks * _MOST_THREADS:
        return RowsParams(RowsKernel.STREAMED, launch_config(gpu, rows.count, (CHUNK // per_thread,)), rows)
    kernel = RowsKernel.ALIGNED if problem.aligned else RowsKernel.SHIFTED
    blocks = (
        1 if threads <= _MOST_THREADS else min(most_blocks, ceil_div(threads, tuning.ROW_CLUSTER_THREADS))
    )
    threads = next_power_of_two(threads) if threads <= WARP else round_up(ceil_div(threads, blocks), WARP)
    per_block = max(1, tuning.SMALL_BLOCK // threads)
    grid = ceil_div(rows.count, per_block) * blocks
    return RowsParams(kernel, launch_config(gpu, grid, (threads, per_block), cluster_blocks=blocks), rows)


def plan(problem: RowsProblem) -> Kernel:
    params = plan_launch(problem, compiled_for(problem.device))
    name = params.kernel.name.lower() + ", in a cluster" * (params.config.cluster_blocks > 1)
    return cuda_kernel(f"fused ({name})", problem.device, "rows", [pack(params)])
