"""Adds the steps that finish the gradients of a norm's weight and bias, from partial sums of its kernel.

Each of those gradients is a sum down all the rows, in the fixed order of docs/order.md: each chunk of 8192
rows is added as a binary tree, and the chunks' totals are added in turn. A GPU kernel sums each group of
rows, which is an aligned power of two of them. Such a sum is a subtree of its chunk's tree, so the group's
size changes no bit.
"""

from __future__ import annotations

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import ProgramBuilder
from torch_reduce_ops._core.recipe import CHUNK
from torch_reduce_ops._runtime.plans import include_call

from .problem import Formula, Rows


def reserve_subtrees(builder: ProgramBuilder, rows: Rows, group: int = 1) -> Operand:
    """Returns a temporary for a kernel's partial sums, of shape (groups of rows, parameters * columns).

    `group` is the number of rows in a group. A group norm has one partial sum per sample instead, and its
    columns are the channels.
    """
    if rows.formula is Formula.GROUP_NORM:
        count, columns = rows.count // rows.groups, rows.groups * rows.channels
    else:
        count, columns = ceil_div(rows.count, group), rows.length
    return builder.temporary([count, rows.parameter_grads * columns], widened(rows.element))


def sum_subtrees(builder: ProgramBuilder, backend: str, subtrees: Operand, group: int = 1) -> Operand | None:
    """Adds steps that sum the subtrees of each chunk of rows, and returns those totals as (chunk, column).

    The caller must then launch a fold, which adds the totals from top to bottom into `parameter_grads`. If
    there is only one chunk, or each group is a single row, a plain sum already has the right order. Then
    these steps write `parameter_grads` themselves, and None is returned.

    For example, 20000 rows in groups of 16 leave 1250 subtrees. Those make two full chunks of 512 and a last
    one of 226, so three totals are returned.
    """
    (groups, width), groups_per_chunk = subtrees.shape, CHUNK // group
    if groups <= groups_per_chunk or group == 1:
        out = Operand((width,), (1,), subtrees.dtype, subtrees.device, buffer="parameter_grads")
        include_call(builder, backend, "sum", subtrees, (0,), out=out)
        return None
    full_chunks, groups_left = divmod(groups, groups_per_chunk)
    totals = builder.temporary([ceil_div(groups, groups_per_chunk), width], subtrees.dtype)
    by_chunk = subtrees.view(full_chunks, groups_per_chunk, width)
    include_call(builder, backend, "sum", by_chunk, (1,), out=totals.narrow(0, 0, full_chunks))
    if groups_left:
        last_chunk = subtrees.narrow(0, groups - groups_left, groups_left)
        # `True` is the sum's `keepdim`.
        include_call(builder, backend, "sum", last_chunk, (0,), True, out=totals.narrow(0, full_chunks, 1))
    return totals
