"""Collapses an add's layout to a problem, with copies of its operands where it must."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dtypes import converted, roundable
from torch_reduce_ops._core.geometry import dense_strides
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.rules import Planner

from .problem import AddProblem, add_geometry

Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


def _copy_as(tensor: torch.Tensor, like: Operand) -> torch.Tensor:
    copy = torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device=like.device)
    if tensor.device == like.device:
        return copy.copy_(roundable(tensor.detach(), like.dtype))
    # A 0-d CPU tensor travels as a kernel argument, which needs no synchronization.
    return copy.fill_(converted(tensor.detach(), like.dtype).item())


def _with_copies(run: Run, copies: Sequence[Operand | None]) -> Run:
    def copy_and_run(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        left = left if copies[0] is None else _copy_as(left, copies[0])
        right = right if copies[1] is None else _copy_as(right, copies[1])
        if copies[2] is None:
            run(left, right, out)
        else:
            temporary = out.new_empty_strided(out.shape, copies[2].strides)
            run(left, right, temporary)
            out.detach().copy_(temporary)

    return copy_and_run


def _swapping(run: Run) -> Run:
    return lambda left, right, out: run(right, left, out)


def _dense_like(operand: Operand, result: Operand) -> Operand:
    """In the result's dtype and on its device, with the dims in the order that they have now."""
    order = sorted(range(len(operand.shape)), key=lambda dim: operand.strides[dim])
    return Operand(operand.shape, dense_strides(operand.shape, order), result.dtype, result.device)


def plan_add(left: Operand, right: Operand, result: Operand, choose: Planner) -> Kernel:
    conversions = [None if each[2:4] == result[2:4] else _dense_like(each, result) for each in (left, right)]
    # If the layout has too many dims, operands that all lie alike collapse to one.
    dense = _dense_like(result, result)
    for copies in ([*conversions, None], [dense, dense, None if dense[:4] == result[:4] else dense]):
        operands = [copy or each for copy, each in zip(copies, (left, right, result), strict=True)]
        dims = list(zip(result.shape, *(each.strides_as(result.shape) for each in operands), strict=True))
        if found := add_geometry([] if 0 in result.shape else dims):
            geometry, swapped = found
            break

    a, b, c = (each.misalignment for each in operands)
    kernel = choose(AddProblem(result.device, result.dtype, geometry, (b, a, c) if swapped else (a, b, c)))
    if 0 in result.shape:
        return Kernel("none (empty)", lambda *tensors: None)
    if swapped:
        kernel = Kernel(kernel.name, _swapping(kernel.run))
    if any(copies):
        kernel = Kernel(f"{kernel.name}, with copied operands", _with_copies(kernel.run, copies))
    return kernel
