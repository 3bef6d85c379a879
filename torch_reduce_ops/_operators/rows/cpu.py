"""The `cpu` backend of the row operators: chooses one of the kernels in csrc/cpu/rows/."""

from __future__ import annotations

import torch

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._core.dtypes import dtype_name, widened
from torch_reduce_ops._core.program import Program, ProgramBuilder

from .problem import BUFFERS, NORMS, VARIANCES, Formula, RowsProblem, kernel_arguments
from .subtrees import reserve_subtrees, sum_subtrees

_BLOCK_ELEMENTS = 32  # The general kernel takes this many at a time, so a shorter row wastes SIMD lanes.


def plan(problem: RowsProblem) -> Program:
    """Returns the launches that apply one operator, such as softmax, to the rows that `problem` describes."""
    rows = problem.rows
    is_short = rows.length < _BLOCK_ELEMENTS
    if is_short and rows.element != torch.float64 and rows.formula not in NORMS + VARIANCES:
        return Program.of_one_step("fused (a row to each lane)", cpu_launch("short_rows", rows), *BUFFERS)
    launch = cpu_launch(f"rows_{dtype_name(widened(rows.element))}", rows)
    if not (rows.parameter_grads and rows.formula is Formula.GROUP_NORM):
        return Program.of_one_step("fused", launch, *BUFFERS)

    # For other norms the kernel finishes the parameters' gradients itself. For a group norm it writes one
    # partial sum per sample, and a second step adds those up.
    builder = ProgramBuilder(problem.device)
    by_sample = reserve_subtrees(builder, rows)
    builder.add_step(launch, *kernel_arguments(parameter_grads=by_sample))
    sum_subtrees(builder, "cpu", by_sample)
    return builder.build("fused")
