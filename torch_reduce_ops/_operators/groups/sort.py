"""Turns the index of `group_reduce` into offsets and an order, with torch's own sort.

The index names the group of each position. Afterwards, group `g` has the positions
`order[offsets[g]:offsets[g + 1]]`, in ascending order. For three groups, the index [2, 0, 2, 0] gives the
offsets [0, 2, 2, 4] and the order [1, 3, 0, 2].

Nothing runs here. The builder only records torch's operators as steps, which run on each call.
"""

from __future__ import annotations

import torch

from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import Argument, ProgramBuilder

from .problem import GroupProblem

aten = torch.ops.aten
_KEY_DTYPES = torch.int8, torch.int16, torch.int32, torch.int64


def offsets_and_order(builder: ProgramBuilder, problem: GroupProblem) -> tuple[Argument, Operand | None]:
    """Adds the steps that sort the problem's index, if it has one, and returns the offsets and the order.

    Both are contiguous int64, and the order is None if there is no index. No step may wait for the device, so
    none can raise for an index that is out of range. Instead the last offset is set to -1, which the kernel
    that reads the offsets refuses.
    """
    index, groups, length = problem.index, problem.groups, problem.lines.length
    if index is None:
        return "offsets", None
    offsets, order = builder.temporary([groups + 1], torch.int64), builder.temporary([length], torch.int64)
    starts, end = offsets.narrow(0, 0, groups), offsets.narrow(0, groups, 1)

    # A radix sort takes a pass for each byte, so the keys use every value of the narrowest possible dtype.
    # Flipping the sign bit keeps the groups in order: with int8, groups 0 to 255 get the keys -128 to 127.
    key_dtype = next(dtype for dtype in _KEY_DTYPES if groups <= 2 ** (8 * dtype.itemsize))
    lowest_key = torch.iinfo(key_dtype).min
    keys, sorted_keys = builder.temporary([length], key_dtype), builder.temporary([length], key_dtype)
    group_keys = builder.temporary([groups], key_dtype)
    builder.copy(keys, index)
    builder.add_torch_op(aten.bitwise_xor_.Scalar, keys, lowest_key)
    stable, dim, descending = True, 0, False
    builder.add_torch_op(aten.sort.values_stable, keys, stable, dim, descending, sorted_keys, order)
    builder.add_torch_op(aten.arange.start_out, lowest_key, lowest_key + groups, 1, group_keys)
    search_defaults = False, False, None, None  # out_int32, right, side and sorter.
    builder.add_torch_op(aten.searchsorted.Tensor_out, sorted_keys, group_keys, *search_defaults, starts)
    builder.fill(end, length)

    if length:
        lowest, highest = builder.temporary([], index.dtype), builder.temporary([], index.dtype)
        is_bad, last_group = builder.temporary([], torch.bool), min(groups - 1, torch.iinfo(index.dtype).max)
        builder.add_torch_op(aten.aminmax.out, index, None, False, lowest, highest)  # No dim, no keepdim.
        for compare, extreme, limit in ((aten.lt, lowest, 0), (aten.gt, highest, last_group)):
            builder.add_torch_op(compare.Scalar_out, extreme, limit, is_bad)
            builder.add_torch_op(aten.masked_fill_.Scalar, end, is_bad, -1)
    return offsets, order
