"""The row operators in CUDA C++, by csrc/cuda/rows/: chooses the kernel, and what follows it."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cuda import compiled_for, cuda_kernel, tuning
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._backends.native import mirrors, pack
from torch_reduce_ops._core.geometry import ceil_div

from ..composed import composed
from ..plan import reducing, transposing
from ..problem import NORMS, Reduction, Rows, RowsProblem
from ..subtrees import chunks_of, summing_subtrees
from .columns import plan_columns
from .launch import MOST_THREADS, Launch, most_shared_bytes
from .long_row import plan_long_row
from .row import plan_row
from .strip import MOST_INNER, plan_strip


@mirrors("cuda/rows/params.h")
class FoldRowsParams(NamedTuple):
    config: LaunchConfig
    chunks: int
    width: int


@mirrors("cuda/rows/params.h")
class TotalLossParams(NamedTuple):
    config: LaunchConfig
    rows: Rows


def plan_launch(problem: RowsProblem, gpu: DeviceInfo) -> Launch:
    rows = problem.rows
    if rows.inner > 1:
        return plan_columns(rows, gpu) or plan_strip(rows, gpu)
    if problem.aligned and (launch := plan_row(rows, gpu)):
        return launch
    is_dense = rows.input_stride == rows.length and (rows.places.grad < 0 or rows.grad_stride == rows.length)
    is_tiny = rows.length <= tuning.LONGEST_ROW_OF_A_THREAD and rows.formula not in NORMS
    if is_tiny and is_dense and (launch := plan_columns(rows, gpu)):  # Each is a column of its own.
        return launch
    writes_row = not (rows.one_result_each or rows.parameter_grads)
    longest = tuning.LONGEST_WRITTEN_STRIP_ROW if writes_row else tuning.LONGEST_STRIP_ROW
    return (plan_strip if rows.length <= longest else plan_long_row)(rows, gpu)


def _with_total_loss(problem: RowsProblem, gpu: DeviceInfo) -> Kernel:
    rows, places, scratch = problem.rows, problem.rows.places, problem.rows.places.out + 1
    each = rows._replace(reduction=Reduction.NONE, result=torch.float32, places=places._replace(out=scratch))
    losses = plan_launch(problem._replace(rows=each), gpu)
    config = launch_config(gpu, 1, (MOST_THREADS,))
    total = TotalLossParams(config, rows._replace(places=places._replace(input=scratch)))
    launches = [(losses.launcher, pack(losses.params)), ("total_loss", pack(total))]
    return cuda_kernel(losses.name, problem.device, launches, 4 * rows.count)


def plan(problem: RowsProblem) -> Kernel:
    device, rows, gpu = problem.device, problem.rows, compiled_for(problem.device)
    if rows.reduction:
        few = rows.count <= tuning.MOST_LOSSES_FOR_A_BLOCK
        return _with_total_loss(problem, gpu) if few else reducing(plan, problem)
    if rows.inner > MOST_INNER:
        return transposing(plan, problem)
    launch = plan_launch(problem, gpu)
    if launch.params.config.shared_bytes > most_shared_bytes(gpu):
        return composed("cuda", rows)  # Before sm_80, a chunk of floats and its gradient do not fit.
    kernel = cuda_kernel(launch.name, device, [(launch.launcher, pack(launch.params))])
    if not rows.parameter_grads:
        return kernel
    chunks, width = chunks_of(rows)
    config = launch_config(gpu, ceil_div(width, tuning.SMALL_BLOCK), (tuning.SMALL_BLOCK,))
    fold = cuda_kernel("fold", device, [("fold_rows", pack(FoldRowsParams(config, chunks, width)))])
    return summing_subtrees("cuda", kernel, rows, launch.group, fold.run)
