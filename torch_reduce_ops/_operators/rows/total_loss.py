"""Plans the sum or the mean of cross-entropy's losses, for a backend whose kernel gives one loss per row."""

from __future__ import annotations

import torch

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import KernelLaunch, Program, ProgramBuilder
from torch_reduce_ops._runtime.plans import include_call
from torch_reduce_ops._runtime.rules import PlanProblem

from .problem import Reduction, RowsProblem, kernel_arguments


def plan_total_loss(
    backend: str, plan: PlanProblem, problem: RowsProblem, total_kernel: KernelLaunch | None = None
) -> Program:
    """Returns the steps that write the rows' unrounded losses to a temporary, and then reduce them.

    `plan` is the backend's planning function. It is called for the same work with no reduction, and must
    return a single step. `total_kernel` takes the losses as its `input`, and writes their sum or mean to
    `out`. Without one, the backend's `sum` and torch's elementwise operators do that.
    """
    device, rows, dtype = problem.device, problem.rows, widened(problem.rows.element)
    builder = ProgramBuilder(device)
    losses = builder.temporary([rows.count], dtype)
    per_row = plan(problem._replace(rows=rows._replace(reduction=Reduction.NONE, result=dtype)))
    (step,) = per_row.steps
    builder.add_step(step.action, *kernel_arguments(out=losses))
    if total_kernel is not None:
        builder.add_step(total_kernel, *kernel_arguments(input=losses))
        return builder.build(per_row.name)

    total = builder.temporary([], dtype)
    include_call(builder, backend, "sum", losses, out=total)
    if rows.reduction is Reduction.MEAN:
        target = Operand((rows.count,), (1,), torch.int64, device, buffer="target")
        is_counted, count = builder.temporary([rows.count], torch.bool), builder.temporary([], torch.int64)
        builder.add_torch_op(torch.ops.aten.ne.Scalar_out, target, rows.ignore_index, is_counted)
        include_call(builder, backend, "sum", is_counted, out=count)
        builder.add_torch_op(torch.ops.aten.div_.Tensor, total, count)
    builder.copy(Operand((), (), rows.result, device, buffer="out"), total)
    return builder.build(per_row.name)
