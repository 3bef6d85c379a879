"""The operators' Autograd kernels.

`torch.library.register_autograd` has no forward mode and does not work under torch.func, so these
apply a function of one level, as torch's own generated kernels do.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import compress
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
from .rules import Operator, TensorInfo, as_returned, as_tuple
from .run import run

_OTHER_ARGUMENTS = 3  # Of `_Derivatives.forward`, before the inputs.


def _restore(ctx: Any, saved: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """Returns the node's call and results, with the saved tensors back in their places."""
    call = ctx.call._replace(**dict(zip(ctx.saved_names, saved, strict=False)))
    return call, saved[len(ctx.saved_names) :] if ctx.op.saves_results else ctx.results


def _info(tensor: Tensor) -> TensorInfo:
    return TensorInfo(tuple(tensor.shape), tensor.dtype, tensor.device)


def gradients(
    op: Operator[Any],
    call: Any,
    results: Sequence[Any],
    grads: Sequence[Tensor | None],
    needed: Collection[str],
) -> dict[str, Tensor]:
    """Returns the gradients of the `needed` inputs in their own dtypes. One that is zero may be missing."""
    if all(grad is None for grad in grads):
        return {}
    return {
        name: converted(grad, getattr(call, name).dtype)
        for name, grad in op.backward(call, results, grads, needed).items()
        if name in needed and grad is not None
    }


def _inputs_requiring_grad(ctx: Any) -> list[str]:
    return list(compress(ctx.op.input_positions, ctx.needs_input_grad[_OTHER_ARGUMENTS:]))


def _inputs_needed_now(ctx: Any) -> list[str]:
    """Returns the inputs whose gradients this backward wants. `torch.autograd.grad` may ask for only some."""
    names = _inputs_requiring_grad(ctx)
    if len(names) < 2 or torch.compiler.is_compiling() or transforms_are_active():
        return names
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    return [name for name, node in zip(names, nodes, strict=False) if backward_will_reach(node)]


class _Forward(NamedTuple):
    compute: Callable[[], Any]
    # Whether to save all that forward mode may need. A checkpoint needs each run of a call to agree on it.
    saves_all: bool


class _Derivatives(SingleLevelFunction):
    """The autograd node of a call through Python. It saves tensors, and calls the operator's rules."""

    @staticmethod
    def forward(ctx: Any, op: Operator[Any], call: Any, forward: _Forward, *inputs: Tensor) -> Any:
        returned = forward.compute()
        results = as_tuple(returned)
        ctx.set_materialize_grads(False)
        ctx.op, ctx.call, ctx.results = op, op.map_tensors(call, _info), list(map(_info, results))
        ctx.saved_names = (
            op.saved_inputs if forward.saves_all else op.saved_for(call, _inputs_requiring_grad(ctx))
        )
        saved = [getattr(call, name) for name in ctx.saved_names]
        if op.saves_results:
            saved += results
        ctx.has_saved = bool(saved)  # A node that saves nothing can be run again, as torch's can.
        if saved:
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*saved)
        return returned

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = _inputs_needed_now(ctx)
        call, results = _restore(ctx, ctx.saved_tensors if ctx.has_saved else ())
        found = gradients(ctx.op, call, results, grads, needed)
        return *[None] * _OTHER_ARGUMENTS, *map(found.get, ctx.op.input_positions)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        named = zip(ctx.op.input_positions, tangents[_OTHER_ARGUMENTS:], strict=True)
        present = {name: tangent for name, tangent in named if tangent is not None}
        with forward_mode(True):
            saved = [primal_of(tensor) for tensor in (ctx.saved_tensors if ctx.has_saved else ())]
            call, results = _restore(ctx, saved)
            return as_returned(ctx.op.jvp(call, results, present))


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


def kernel(op: Operator[Any]) -> Callable[..., Any]:
    function: Any = type(op.title, (_Derivatives,), {})

    def differentiate(keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
        if only_a_device_is_left(keyset) and not _wants_derivatives(args):
            return run(op, *args, **kwargs)  # Saves a second trip through the dispatcher.
        call = op.bind(*args, **kwargs)
        inputs = [getattr(call, name) for name in op.input_positions]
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
            op, call, _Forward(compute, has_tangents or transforms_are_active()), *inputs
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


def out_kernel(op: Operator[Any]) -> Callable[..., Any]:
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
