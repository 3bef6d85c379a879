"""The shape, strides, dtype and device of an add's result, which are those that `torch.add` would give.

Sizes may be symbolic. `known(condition)` is the condition's value, or False if that depends on data that a
compiler cannot see.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_reduce_ops._core.dtypes import FLOATS, INTEGERS, check_dtype
from torch_reduce_ops._core.geometry import dense_strides
from torch_reduce_ops._core.operand import Operand, broadcast_shapes
from torch_reduce_ops._core.torch_private.compiler import known

_CHANNELS_LAST = 1, 3, 2, 0  # The dims of NCHW, fastest first.


def _dim_order(shape: Sequence[int], strides_of_inputs: Sequence[Sequence[int]]) -> list[int]:
    """Returns the result's dims, fastest first, by the insertion sort of torch's TensorIterator."""

    def is_slower(a: int, b: int) -> bool | None:
        """Whether dim `a` is slower than `b` in the first input that tells them apart, or else None."""
        for strides in strides_of_inputs:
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
            slower = is_slower(order[other], order[moving])
            if slower:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif slower is not None:
                break
    return order


def _known_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(known(a == b) for a, b in zip(first, second, strict=True))


def _result_strides(shape: Sequence[int], left: Operand, right: Operand) -> tuple[int, ...]:
    """Returns the strides that `torch.add` would give its result.

    torch has special cases for inputs of equal shape. They matter only if some dim has size 0 or 1.
    """
    row_major = list(reversed(range(len(shape))))
    not_empty: list[Any] = [torch.sym_max(size, 1) for size in shape]
    if _known_equal(left.shape, right.shape):
        is_empty = any(known(size == 0) for size in shape)
        if is_empty or (left.dense_in(row_major) and right.dense_in(row_major)):
            return dense_strides(not_empty, row_major)
        if len(shape) == 4 and left.dense_in(_CHANNELS_LAST) and right.dense_in(_CHANNELS_LAST):
            return dense_strides(shape, _CHANNELS_LAST)
        if _known_equal(left.strides, right.strides):
            long_dims = [dim for dim in row_major if not known(shape[dim] == 1)]
            order = _dim_order([shape[dim] for dim in long_dims], [[left.strides[dim] for dim in long_dims]])
            if left.dense_in([long_dims[position] for position in order]):
                return tuple(left.strides)
    order = _dim_order(shape, [left.strides_as(shape), right.strides_as(shape)])
    return dense_strides(not_empty if order == row_major else shape, order)


def add_dtype(left: Operand, right: Operand) -> torch.dtype:
    """Checks the inputs' dtypes, and returns the one that they promote to."""
    for input in (left, right):
        check_dtype("add", input.dtype, INTEGERS + FLOATS)
    if bool(left.shape) == bool(right.shape):
        return torch.promote_types(left.dtype, right.dtype)
    # A 0-d tensor decides only if it is a float and the other is not.
    tensor, scalar = (left, right) if left.shape else (right, left)
    return scalar.dtype if scalar.dtype in FLOATS and tensor.dtype not in FLOATS else tensor.dtype


def add_result(left: Operand, right: Operand) -> Operand:
    """Checks the inputs, and returns the result's layout. A 0-d CPU tensor goes with any device."""
    dtype = add_dtype(left, right)
    devices = {input.device for input in (left, right) if input.shape or input.device.type != "cpu"}
    if len(devices) > 1:
        raise RuntimeError(
            "redux::add: Expected all tensors to be on the same device, "
            f"but found at least two devices, {left.device} and {right.device}"
        )
    shape = broadcast_shapes("add", left.shape, right.shape)
    device = devices.pop() if devices else left.device
    return Operand(shape, _result_strides(shape, left, right), dtype, device)
