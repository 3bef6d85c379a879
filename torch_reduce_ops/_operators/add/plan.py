"""Plans an add: merges its dims, and copies the operands that a kernel cannot take as they are.

Planning works on Operands, which are tensors' layouts without their data. `planner.solve` has a backend plan
the kernel for an AddProblem.
"""

from __future__ import annotations

import torch

from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.planner import Planner

from .problem import AddGeometry, AddProblem, add_geometry


def _on_the_device(planner: Planner, input: Operand) -> Operand:
    """Returns the input, or a temporary on the call's device if it is a 0-d tensor on the CPU.

    `fill_` passes the value as a kernel argument, so it need not wait for the GPU. The dtype stays the same,
    because `fill_` would refuse a value that overflows where a conversion wraps it or gives infinity.
    """
    if input.device == planner.device:
        return input
    scalar = planner.temporary((), input.dtype)
    planner.add_torch_op(torch.ops.aten.fill_.Tensor, scalar, input)
    return scalar


def _converted_layout(input: Operand, dtype: torch.dtype) -> Operand:
    """Returns the layout in which a kernel would read the input: its own, or that of a converted copy."""
    return input if input.dtype == dtype else Operand(input.shape, input.dense_strides, dtype, input.device)


def _collapse(left: Operand, right: Operand, out: Operand) -> tuple[AddGeometry, bool] | None:
    """Returns the merged layout and whether it swaps the inputs, or None if more than four dims remain."""
    strides = left.strides_as(out.shape), right.strides_as(out.shape), out.strides
    return add_geometry(list(zip(out.shape, *strides, strict=True)))


def plan_add(planner: Planner, left: Operand, right: Operand, out: Operand) -> None:
    """Adds the steps of a call that has been checked."""
    if 0 in out.shape:
        return
    inputs, result = [_on_the_device(planner, input) for input in (left, right)], out
    left, right = (_converted_layout(input, out.dtype) for input in inputs)
    collapsed = _collapse(left, right, out)
    if collapsed is None:
        # More than four dims remain. Dense copies that are all laid out alike merge into a single dim.
        left = right = Operand(out.shape, out.dense_strides, out.dtype, out.device)
        collapsed = _collapse(left, right, left)
        if tuple(out.strides) != out.dense_strides:
            result = planner.temporary(out.shape, out.dtype, out.dense_strides)
    assert collapsed is not None
    geometry, swaps_inputs = collapsed

    left, right = (
        input if layout is input else planner.copy_of(input.expand(layout.shape), out.dtype, layout.strides)
        for input, layout in zip(inputs, (left, right), strict=True)
    )
    if swaps_inputs:
        left, right = right, left
    misalignments = left.misalignment, right.misalignment, result.misalignment
    problem = AddProblem(out.device, out.dtype, geometry, misalignments)
    planner.solve(problem, left=left, right=right, out=result)
    if result is not out:
        planner.copy(out, result)
