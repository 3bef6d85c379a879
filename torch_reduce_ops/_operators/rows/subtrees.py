"""Adds the steps that finish the gradients of a norm's weight and bias, from partial sums of its kernel.

Each of those gradients is a sum down all the rows. A GPU kernel sums each group of rows, which is an aligned
power of two of them. Such a sum is a subtree of the fixed order, so the group's size changes no bit.
"""

from __future__ import annotations

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import KernelLaunch, Program, ProgramBuilder
from torch_reduce_ops._core.recipe import CHUNK
from torch_reduce_ops._runtime.plans import include_call

from .problem import Rows, RowsProblem, kernel_arguments


def chunks_of(rows: Rows) -> tuple[int, int]:
    """Returns the shape of the chunks' totals: a row for each chunk of rows, and a column for each sum."""
    return ceil_div(rows.count, CHUNK), rows.parameter_grads * rows.length


def sum_into_parameter_grads(builder: ProgramBuilder, backend: str, partials: Operand) -> None:
    """Adds steps that sum `partials` over dim 0, into the buffer `parameter_grads`."""
    totals = Operand.contiguous(partials.shape[1:], partials.dtype, partials.device)
    include_call(builder, backend, "sum", partials, (0,), out=totals._replace(buffer="parameter_grads"))


def plan_in_groups(
    backend: str, problem: RowsProblem, name: str, kernel: KernelLaunch, group: int, fold: KernelLaunch
) -> Program:
    """Returns the backward of a norm whose `kernel` writes a subtree for each `group` rows.

    The subtrees of each chunk are summed as a tree. `fold` then adds the chunks' totals from top to bottom.
    """
    rows, builder = problem.rows, ProgramBuilder(problem.device)
    (chunks, width), groups = chunks_of(rows), ceil_div(rows.count, group)
    subtrees = builder.temporary([groups, width], widened(rows.element))
    builder.add_step(kernel, *kernel_arguments(parameter_grads=subtrees))
    if chunks == 1 or group == 1:  # A plain sum then has the same order.
        sum_into_parameter_grads(builder, backend, subtrees)
    else:
        groups_per_chunk = CHUNK // group
        full_chunks, groups_left = divmod(groups, groups_per_chunk)
        totals = builder.temporary([chunks, width], subtrees.dtype)
        by_chunk = subtrees.view(full_chunks, groups_per_chunk, width)
        include_call(builder, backend, "sum", by_chunk, (1,), out=totals.narrow(0, 0, full_chunks))
        if groups_left:
            last_chunk = subtrees.narrow(0, groups - groups_left, groups_left)
            include_call(
                builder, backend, "sum", last_chunk, (0,), True, out=totals.narrow(0, full_chunks, 1)
            )
        builder.add_step(fold, totals, "parameter_grads")
    return builder.build(f"{name}, in groups of {group}")


def sample_grads(builder: ProgramBuilder, rows: Rows) -> Operand:
    """Returns a temporary for a group norm's parameter gradients, as (sample, parameter, channel)."""
    shape = rows.count // rows.groups, rows.parameter_grads, rows.groups * rows.channels
    return builder.temporary(shape, widened(rows.element))
