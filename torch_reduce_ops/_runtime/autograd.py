"""The operators' Autograd kernels.

`torch.library.register_autograd` has no forward mode and does not work under torch.func, so these
apply a function of one level, as torch's own generated kernels do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.dtypes import check_layout, converted
from .._core.torch_private.autograd import (
    SingleLevelFunction,
    backward_will_reach,
    call_below_autograd,
    forward_mode,
    forward_mode_is_enabled,
    forward_mode_is_open,
    forward_mode_may_be_on,
    has_tangent,
    only_a_device_is_left,
    primal_of,
    transforms_are_active,
)
from .._core.torch_private.lookup import KeySet
from .plans import run
from .rules import Call, Described, Operator, as_returned, as_tuple


def _restored(ctx: Any, saved: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    names = ctx.names
    call = ctx.call._replace(**dict(zip(names, saved, strict=False))) if names else ctx.call
    return call, saved[len(names) :] if ctx.op.saves_results else ctx.results


def _described(tensor: Tensor | None) -> Described | None:
    return None if tensor is None else Described(tuple(tensor.shape), tensor.dtype, tensor.device)


def gradients(
    op: Operator, call: Call, results: Sequence[Any], grads: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[Tensor | None]:
    if all(each is None for each in grads):
        return [None] * len(needed)
    found = zip(op.backward(call, results, grads, needed), op.inputs(call), needed, strict=True)
    return [
        converted(grad, input.dtype) if wanted and grad is not None else None for grad, input, wanted in found
    ]


def _needed_now(ctx: Any) -> list[bool]:
    """`torch.autograd.grad` may ask for the gradients of only some of the inputs that require one."""
    needed = list(ctx.needs_input_grad[3:])
    if sum(needed) < 2 or torch.compiler.is_compiling() or transforms_are_active():
        return needed
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [each and backward_will_reach(next(nodes)) for each in needed]


class _Work(NamedTuple):
    compute: Callable[[], Any]
    saves_all: bool  # For forward mode. A checkpoint needs each run of a call to agree on it.


class _Derivatives(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, op: Operator, call: Call, work: _Work, *inputs: Tensor) -> Any:
        returned = work.compute()
        results = as_tuple(returned)
        ctx.set_materialize_grads(False)
        ctx.op, ctx.call = op, op.with_inputs(call, map(_described, inputs))
        ctx.results = [*map(_described, results)]
        ctx.names = op.saved_inputs if work.saves_all else op.saved_for(call, ctx.needs_input_grad[3:])
        saved = [getattr(call, name) for name in ctx.names] + list(results) * op.saves_results
        ctx.saves = bool(saved)  # A node that saves nothing can be run again, as torch's can.
        if saved:
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*saved)
        return returned

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = _needed_now(ctx)
        call, results = _restored(ctx, ctx.saved_tensors if ctx.saves else ())
        return None, None, None, *gradients(ctx.op, call, results, grads, needed)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        with forward_mode(True):
            saved = [primal_of(each) for each in (ctx.saved_tensors if ctx.saves else ())]
            return as_returned(ctx.op.jvp(*_restored(ctx, saved), tangents[3:]))


def _wants_derivatives(arguments: Iterable[Any]) -> bool:
    for each in arguments:
        if isinstance(each, Tensor) and (
            (each.requires_grad and torch.is_grad_enabled()) or has_tangent(each)
        ):
            return True
    return False


def _with_the_present_modes(compute: Callable[[], Any]) -> Callable[[], Any]:
    """A Function's forward runs with both modes of autograd off, but an outer transform needs them."""
    backward, forward = torch.is_grad_enabled(), forward_mode_is_enabled()

    def with_modes() -> Any:
        with torch.set_grad_enabled(backward), forward_mode(forward):
            return compute()

    return with_modes


def kernel(op: Operator) -> Callable[..., Any]:
    function: Any = type(op.title, (_Derivatives,), {})

    def differentiate(keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
        if only_a_device_is_left(keyset) and not _wants_derivatives(args):
            return run(op, *args, **kwargs)  # Saves a second trip through the dispatcher.
        call = op.bind(*args, **kwargs)
        inputs = op.inputs(call)
        for input in inputs:
            if input is not None:
                check_layout(op.name, input)
        compute: Callable[[], Any] = partial(
            call_below_autograd, op.overloads.default, keyset, *args, **kwargs
        )
        if transforms_are_active():
            compute = _with_the_present_modes(compute)
        has_tangents = forward_mode_is_open() and any(
            each is not None and has_tangent(each) for each in inputs
        )
        return function.apply_at_one_level(
            op, call, _Work(compute, has_tangents or transforms_are_active()), *inputs
        )

    return differentiate


def may_be_differentiated(tensors: Iterable[Tensor | None]) -> bool:
    """Inside a backward: whether what it makes of these tensors needs derivatives of its own."""
    again = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    return again or forward_mode_is_open()


def with_derivatives_of(value: Tensor, twin: Tensor) -> Tensor:
    """A fused kernel's `value` plus -0.0, which changes no bit. `twin` is the same, composed."""
    twin = torch.where(twin.isfinite(), twin, 0)
    with torch.no_grad():  # The batches of `vectorize=True` cannot be detached.
        constant = twin.detach() if forward_mode_may_be_on() else twin.clone()
    return value - converted(constant - twin, value.dtype)


def refuse_derivatives(name: str, tensors: Sequence[Tensor], plain: bool = True) -> None:
    """For a call with `out=`."""
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        raise RuntimeError(
            f"redux::{name}(): functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )
    for tensor in tensors:
        check_layout(name, tensor)
        # Asking for a tangent leaves a node in a graph that is being traced.
        if (plain or forward_mode_may_be_on()) and has_tangent(tensor):
            raise NotImplementedError(
                f"Trying to use forward AD with redux::{name}.out that does not support it "
                "because it is an out= function"
            )


def out_kernel(op: Operator) -> Callable[..., Any]:
    def check(keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
        direct = only_a_device_is_left(keyset)
        refuse_derivatives(
            op.name, [each for each in (*args, kwargs["out"]) if isinstance(each, Tensor)], direct
        )
        return (
            run(op, *args, **kwargs)
            if direct
            else call_below_autograd(op.overloads.out, keyset, *args, **kwargs)
        )

    return check
