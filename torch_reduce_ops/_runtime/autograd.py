"""The operators' Autograd kernels in Python, which connect each one's `backward` and `jvp` to torch.

`torch.library.register_autograd` has no forward mode and does not work under torch.func. So these kernels
apply an autograd Function that sees one level of torch.func at a time, as torch's own generated kernels do.

A *call* is an operator's arguments as a named tuple. In the call that a node keeps, each tensor is replaced
by a TensorInfo (its shape, dtype and device), and the saved tensors are put back for the backward.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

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

# `_Derivatives.forward` takes this many arguments between `ctx` and the input tensors.
_LEADING_ARGUMENTS = 4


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
    return list(compress(ctx.op.input_positions, ctx.needs_input_grad[_LEADING_ARGUMENTS:]))


def _inputs_needed_now(ctx: Any) -> list[str]:
    """Returns the inputs whose gradients this backward wants. `torch.autograd.grad` may ask for only some."""
    names = _inputs_requiring_grad(ctx)
    if len(names) < 2 or torch.compiler.is_compiling() or transforms_are_active():
        return names
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    return [name for name, node in zip(names, nodes, strict=False) if backward_will_reach(node)]


class _Derivatives(SingleLevelFunction):
    """The autograd node of a call through Python. It saves tensors, and calls `op.backward` or `op.jvp`."""

    @staticmethod
    def forward(
        ctx: Any, op: Operator[Any], call: Any, compute: Any, saves_all: bool, *inputs: Tensor
    ) -> Any:
        """Returns `compute()`, and saves the tensors that the derivatives need.

        With `saves_all`, it saves every input that forward mode may need, and not only those for the wanted
        gradients. Under activation checkpointing, the original run and the recomputation must agree on it.
        """
        returned = compute()
        results = as_tuple(returned)
        ctx.set_materialize_grads(False)
        ctx.op, ctx.call, ctx.results = op, op.map_tensors(call, _info), list(map(_info, results))
        ctx.saved_names = op.saved_inputs if saves_all else op.saved_for(call, _inputs_requiring_grad(ctx))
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
        by_name = gradients(ctx.op, call, results, grads, needed)
        return *[None] * _LEADING_ARGUMENTS, *map(by_name.get, ctx.op.input_positions)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        named = zip(ctx.op.input_positions, tangents[_LEADING_ARGUMENTS:], strict=True)
        present = {name: tangent for name, tangent in named if tangent is not None}
        with forward_mode(True):
            saved = [primal_of(tensor) for tensor in (ctx.saved_tensors if ctx.has_saved else ())]
            call, results = _restore(ctx, saved)
            return as_returned(ctx.op.jvp(call, results, present))


def _wants_derivatives(arguments: Iterable[Any]) -> bool:
    for argument in arguments:
        if isinstance(argument, Tensor) and (
            (argument.requires_grad and torch.is_grad_enabled()) or has_tangent(argument)
        ):
            return True
    return False


def _in_the_current_modes(compute: Callable[[], Any]) -> Callable[[], Any]:
    """Wraps `compute` to run with autograd's two modes as they are now.

    A Function's forward runs with both turned off, but an outer torch.func transform needs them.
    """
    backward, forward = torch.is_grad_enabled(), forward_mode_is_enabled()

    def with_modes() -> Any:
        with torch.set_grad_enabled(backward), forward_mode(forward):
            return compute()

    return with_modes


def kernel(op: Operator[Any]) -> Callable[..., Any]:
    """Returns the operator's Autograd kernel, which records a node if any derivative is wanted."""
    function: Any = type(op.title, (_Derivatives,), {})  # The class's name is what graphs show.

    def differentiate(keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
        if only_a_device_is_left(keyset) and not _wants_derivatives(args):
            return run(op, *args, **kwargs)  # This saves a second trip through the dispatcher.
        call = op.bind(*args, **kwargs)
        tensors = op.tensors(call).values()
        for tensor in tensors:
            check_layout(op.name, tensor)
        compute: Callable[[], Any] = partial(
            call_below_autograd, op.overloads.default, keyset, *args, **kwargs
        )
        if transforms_are_active():
            compute = _in_the_current_modes(compute)
        saves_all = transforms_are_active() or (forward_mode_is_open() and any(map(has_tangent, tensors)))
        inputs = [getattr(call, name) for name in op.input_positions]
        return function.apply_at_one_level(op, call, compute, saves_all, *inputs)

    return differentiate


def may_be_differentiated(tensors: Iterable[Tensor | None]) -> bool:
    """Inside a backward, returns whether gradients made from these tensors need derivatives of their own."""
    requires_grad = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return (requires_grad and torch.is_grad_enabled()) or forward_mode_is_open()


def with_derivatives_of(value: Tensor, composed: Tensor) -> Tensor:
    """Returns a tensor with the bits of `value` and the derivatives of `composed`.

    `value` comes from a fused kernel that has no derivatives, and `composed` is the same quantity computed
    from differentiable operators. Subtracting `composed - composed`, which is +0.0, changes no bit.
    """
    composed = torch.where(composed.isfinite(), composed, 0)
    with torch.no_grad():  # The batches of `vectorize=True` cannot be detached, so those are cloned.
        constant = composed.detach() if forward_mode_may_be_on() else composed.clone()
    return value - converted(constant - composed, value.dtype)


def refuse_derivatives(name: str, tensors: Sequence[Tensor], are_plain: bool = True) -> None:
    """Raises torch's error if a call with `out=` wants a derivative.

    `are_plain` is False if a dispatch mode or subclass will get the call, as it does during tracing.
    """
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError(
            f"redux::{name}(): functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )
    for tensor in tensors:
        check_layout(name, tensor)
        # Asking for a tangent would leave a node in a graph that is being traced.
        if (are_plain or forward_mode_may_be_on()) and has_tangent(tensor):
            raise NotImplementedError(
                f"Trying to use forward AD with redux::{name}.out that does not support it "
                "because it is an out= function"
            )


def out_kernel(op: Operator[Any]) -> Callable[..., Any]:
    """Returns the Autograd kernel of the operator's `.out` overload, which refuses all derivatives."""

    def check(keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
        tensors = [argument for argument in (*args, kwargs["out"]) if isinstance(argument, Tensor)]
        are_plain = only_a_device_is_left(keyset)
        refuse_derivatives(op.name, tensors, are_plain)
        if are_plain:
            return run(op, *args, **kwargs)
        return call_below_autograd(op.overloads.out, keyset, *args, **kwargs)

    return check
