"""The `cuda` backend of the row operators: chooses a kernel of csrc/cuda/rows/, and the steps after it.

csrc/cuda/rows/params.h compares the four kernels. Each has a planner of its name in this folder.

A row is a set of elements that are reduced together, and a formula is the operator that is applied to each
row, such as softmax. A problem describes one such piece of work, and `plan` returns the launches that do it.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cuda import compiled_for, cuda_launch
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.program import Program, ProgramBuilder

from ..composed import plan_composed
from ..problem import BUFFERS, NORMS, Rows, RowsProblem, kernel_arguments
from ..subtrees import reserve_subtrees, sum_subtrees
from ..total_loss import plan_total_loss
from . import tuning
from .columns import plan_columns
from .launch import MAX_THREADS, RowLaunch, max_shared_bytes
from .long_row import plan_long_row
from .row import plan_row
from .strip import plan_strip


@mirrors("cuda/rows/params.h")
class FoldRowsParams(NamedTuple):
    config: LaunchConfig
    chunks: int
    width: int


@mirrors("cuda/rows/params.h")
class TotalLossParams(NamedTuple):
    config: LaunchConfig
    rows: Rows


def plan_launch(problem: RowsProblem, gpu: DeviceInfo) -> RowLaunch:
    """Returns the launch of the fastest kernel that takes these rows."""
    rows = problem.rows
    if rows.inner > 1:
        return plan_columns(rows, gpu) or plan_strip(rows, gpu)
    if problem.aligned and (launch := plan_row(rows, gpu)):
        return launch
    # The kernel for columns can take tiny rows with no gaps between them, as a (count, length, 1) tensor.
    is_dense = rows.input_stride == rows.length and (not rows.reads_grad or rows.grad_stride == rows.length)
    is_tiny = rows.length <= tuning.MAX_THREAD_ROW_ELEMENTS and rows.formula not in NORMS
    if is_tiny and is_dense and (launch := plan_columns(rows, gpu)):
        return launch
    longest_in_a_strip = tuning.MAX_STRIP_ROW_ELEMENTS
    if rows.writes_rows and not rows.parameter_grads:
        longest_in_a_strip = tuning.MAX_WRITTEN_STRIP_ROW_ELEMENTS
    return plan_strip(rows, gpu) if rows.length <= longest_in_a_strip else plan_long_row(rows, gpu)


def plan(problem: RowsProblem) -> Program:
    device, rows, gpu = problem.device, problem.rows, compiled_for(problem.device)
    # Cross-entropy's losses are to be summed or averaged.
    if rows.reduction:
        total_kernel = None
        if rows.have_a_cuda_kernel and rows.count <= tuning.MAX_LOSSES_FOR_ONE_BLOCK:
            params = TotalLossParams(launch_config(gpu, 1, (MAX_THREADS,)), rows)
            total_kernel = cuda_launch("total_loss", params, device)
        return plan_total_loss("cuda", plan, problem, total_kernel)
    if not rows.have_a_cuda_kernel:
        return plan_composed(rows)
    launch = plan_launch(problem, gpu)
    if launch.params.config.shared_bytes > max_shared_bytes(gpu):
        return plan_composed(rows)  # Before sm_80, 8192 floats and their gradients do not fit.
    kernel = cuda_launch(launch.launcher, launch.params, device)
    if not rows.parameter_grads:
        return Program.of_one_step(launch.name, kernel, *BUFFERS)

    # A norm's parameter gradients are sums over all rows. The kernel sums each group of rows (a subtree), and
    # `sum_subtrees` adds those up. If it leaves one total per chunk of 8192 rows, the fold adds those in
    # turn.
    builder = ProgramBuilder(device)
    subtrees = reserve_subtrees(builder, rows, launch.group)
    builder.add_step(kernel, *kernel_arguments(parameter_grads=subtrees))
    if totals := sum_subtrees(builder, "cuda", subtrees, launch.group):
        (chunks, width), threads = totals.shape, tuning.SMALL_BLOCK_THREADS
        fold = FoldRowsParams(launch_config(gpu, ceil_div(width, threads), (threads,)), chunks, width)
        builder.add_step(cuda_launch("fold_rows", fold, device), totals, "parameter_grads")
    return builder.build(f"{launch.name}, in groups of {launch.group}")
