"""Runs `add` on real tensors: plans each kind of call once, then only launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from . import _shortcut
from ._dtypes import converted, roundable
from ._geometry import add_geometry, dense_strides
from ._plan import (
    Plan,
    check_apart,
    check_storage,
    check_writable,
    checked_out,
    choose_kernel,
    keeping_plans,
    signature,
)
from ._preference import current_preference
from ._problem import AddProblem
from ._shapes import Operand, Signature, add_result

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


@keeping_plans
def plan_add(left: Signature, right: Signature, out: Signature | None, preference: str) -> Plan:
    inputs = Operand(*left[:4]), Operand(*right[:4])
    result = add_result(*inputs)
    if out is not None:
        result = checked_out("add", out, result)

    conversions = [None if each[2:] == result[2:] else _dense_like(each, result) for each in inputs]
    # If the layout has too many dims, operands that all lie alike collapse to one.
    dense = _dense_like(result, result)
    for copies in ([*conversions, None], [dense, dense, None if dense == result else dense]):
        operands = (copy or each for copy, each in zip(copies, (*inputs, result), strict=True))
        dims = list(zip(result.shape, *(each.strides_as(result.shape) for each in operands), strict=True))
        if found := add_geometry([] if 0 in result.shape else dims):
            geometry, swapped = found
            break

    a, b, c = (
        0 if copy or not each else each[4] for copy, each in zip(copies, (left, right, out), strict=True)
    )
    problem = AddProblem(result.device, result.dtype, geometry, (b, a, c) if swapped else (a, b, c))
    backend, (kernel, run, native) = choose_kernel(problem, preference)
    if 0 in result.shape:
        return Plan(inputs, result, lambda *tensors: None, problem, backend, "none (empty)")
    if swapped:
        run = _swapping(run)
    if any(copies):
        run, kernel = _with_copies(run, copies), f"{kernel}, with copied operands"
    direct = out is None and not swapped and not any(copies)
    shortcut = _shortcut.remember("add", [left, right], [], preference, native if direct else None, result)
    return Plan(inputs, result, run, problem, backend, kernel, shortcut)


def _is_exactly(input: torch.Tensor, out: torch.Tensor) -> bool:
    if input.data_ptr() != out.data_ptr() or input.itemsize != out.itemsize or input.numel() != out.numel():
        return False
    strides = zip(out.shape, Operand.of(input).strides_as(out.shape), out.stride(), strict=True)
    return all(size == 1 or read == written for size, read, written in strides)


def checked_plan(left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor | None = None) -> Plan:
    written = None if out is None else signature(out)
    plan = plan_add(signature(left), signature(right), written, current_preference())
    check_storage("add", left, plan.spans[0])
    check_storage("add", right, plan.spans[1])
    if out is not None:
        check_storage("add", out, plan.spans[2])
        for input in (left, right):
            if not _is_exactly(input, out):
                check_apart("add", input, out)
        check_writable("add", out)
    return plan


def run_add(
    left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor | None:
    return checked_plan(left, right, out=out).execute(left, right, out=out)
