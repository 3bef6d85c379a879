"""The shape, strides and dtype of an add's result, by torch's rules. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_reduce_ops._core.dtypes import FLOATS, INTEGERS, check_dtype
from torch_reduce_ops._core.geometry import dense_strides
from torch_reduce_ops._core.operand import Operand, broadcast_shapes
from torch_reduce_ops._core.torch_private.compiler import known


def _dim_order(shape: Sequence[int], operands: Sequence[Sequence[int]]) -> list[int]:
    """Fastest first, by torch's rule: the first operand with a view on two dims orders them."""

    def slower(a: int, b: int) -> bool | None:
        for strides in operands:
            if known(strides[a] == 0) or known(strides[b] == 0):
                continue
            if known(strides[a] < strides[b]):
                return False
            if known(strides[a] > strides[b]) or known(shape[a] > shape[b]):
                return True
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = slower(order[other], order[moving])
            if verdict:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif verdict is not None:
                break
    return order


def _add_strides(shape: Sequence[int], left: Operand, right: Operand) -> tuple[int, ...]:
    row_major = list(reversed(range(len(shape))))
    not_empty: list[Any] = [torch.sym_max(size, 1) for size in shape]
    same_shape = len(left.shape) == len(right.shape) and all(
        known(a == b) for a, b in zip(left.shape, right.shape, strict=True)
    )
    if same_shape:
        if any(known(size == 0) for size in shape) or (
            left.dense_in(row_major) and right.dense_in(row_major)
        ):
            return dense_strides(not_empty, row_major)
        channels_last = [1, 3, 2, 0]
        if len(shape) == 4 and left.dense_in(channels_last) and right.dense_in(channels_last):
            return dense_strides(shape, channels_last)
        if all(known(a == b) for a, b in zip(left.strides, right.strides, strict=True)):
            moving = [dim for dim in row_major if not known(shape[dim] == 1)]
            order = _dim_order([shape[dim] for dim in moving], [[left.strides[dim] for dim in moving]])
            if left.dense_in([moving[each] for each in order]):
                return tuple(left.strides)
    order = _dim_order(shape, [left.strides_as(shape), right.strides_as(shape)])
    return dense_strides(not_empty if order == row_major else shape, order)


def add_dtype(left: Operand, right: Operand) -> torch.dtype:
    for operand in (left, right):
        check_dtype("add", operand.dtype, INTEGERS + FLOATS)
    if bool(left.shape) == bool(right.shape):
        return torch.promote_types(left.dtype, right.dtype)
    # A 0-d tensor decides only if it is a float and the other is not.
    tensor, scalar = (left, right) if left.shape else (right, left)
    return scalar.dtype if scalar.dtype in FLOATS and tensor.dtype not in FLOATS else tensor.dtype


def add_result(left: Operand, right: Operand) -> Operand:
    dtype = add_dtype(left, right)
    devices = {each.device for each in (left, right) if each.shape or each.device.type != "cpu"}
    if len(devices) > 1:
        raise RuntimeError(
            "redux::add: Expected all tensors to be on the same device, "
            f"but found at least two devices, {left.device} and {right.device}"
        )
    shape = broadcast_shapes("add", left.shape, right.shape)
    return Operand(shape, _add_strides(shape, left, right), dtype, devices.pop() if devices else left.device)
