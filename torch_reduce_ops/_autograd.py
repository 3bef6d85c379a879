"""The operators' Autograd kernels.

`torch.library.register_autograd` has no forward mode and does not work under torch.func, so these
apply a function of one level, as torch's own generated kernels do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._calls import parse_options
from ._derivatives import DERIVATIVES, Reduced, gradient, sum_to_shape, tangent_of_result
from ._dtypes import check_layout, converted
from ._reductions import Reduction
from ._shapes import reduced_dims
from ._torch_private import (
    KeySet,
    Operator,
    SingleLevelFunction,
    call_below_autograd,
    forward_mode,
    forward_mode_is_enabled,
    forward_mode_may_be_on,
    has_tangent,
    only_a_device_is_left,
    primal_of,
)

Compute = Callable[[], Tensor]


class ReduxReduction(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, input: Tensor, compute: Compute, reduction: Reduction, options: Any) -> Tensor:
        result = compute()
        derivative = DERIVATIVES[reduction.name]
        ctx.set_materialize_grads(False)
        # A node that saves nothing can be run again, as torch's can.
        ctx.saves = derivative.uses_input
        if ctx.saves:
            saved = input, result if derivative.uses_result else None
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*saved)
        ctx.reduction_name, ctx.input_dtype, ctx.dtype = reduction.name, input.dtype, result.dtype
        ctx.call = (
            tuple(input.shape),
            reduced_dims(reduction, input.dim(), options.dim),
            options.keepdim,
            options.ord,
        )
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if grad is None:
            return None, None, None, None
        call = Reduced(*[*ctx.call, *(ctx.saved_tensors if ctx.saves else (None, None)), True])
        return converted(gradient(ctx.reduction_name, call, grad), ctx.input_dtype), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor | None:
        if not ctx.dtype.is_floating_point:
            return None
        with forward_mode(True):
            call = Reduced(
                *ctx.call, *map(primal_of, ctx.saved_tensors if ctx.saves else (None, None)), False
            )
            return tangent_of_result(ctx.reduction_name, call, tangent, ctx.dtype)


class ReduxAdd(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, compute: Compute) -> Tensor:
        result = compute()
        ctx.set_materialize_grads(False)
        ctx.inputs = tuple((tuple(each.shape), each.dtype) for each in (left, right))
        ctx.result = result.shape, result.dtype, result.device
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = [
            converted(sum_to_shape(grad, shape), dtype) if needed and grad is not None else None
            for (shape, dtype), needed in zip(ctx.inputs, ctx.needs_input_grad, strict=False)
        ]
        return *grads, None

    @staticmethod
    def jvp(ctx: Any, left: Tensor | None, right: Tensor | None, _: None) -> Tensor:
        shape, dtype, device = ctx.result
        with forward_mode(True):
            tangents = [converted(each, dtype).to(device) for each in (left, right) if each is not None]
            total: Tensor = torch.ops.redux.add.default(*tangents) if len(tangents) == 2 else tangents[0]
            return total.expand(shape).clone()


def _deferred(op: Operator, keyset: KeySet, *args: Any, **kwargs: Any) -> Compute:
    """A Function's forward runs with both modes off, but an outer transform needs them as they are now."""
    backward, forward = torch.is_grad_enabled(), forward_mode_is_enabled()

    def compute() -> Tensor:
        with torch.set_grad_enabled(backward), forward_mode(forward):
            result: Tensor = call_below_autograd(op, keyset, *args, **kwargs)
        return result

    return compute


def reduction_kernel(reduction: Reduction, op: Operator, run: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keyset: KeySet, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        wanted = input.requires_grad and torch.is_grad_enabled()
        if not wanted and only_a_device_is_left(keyset) and not has_tangent(input):
            return run(input, *args, **kwargs)  # Saves a second trip through the dispatcher.
        check_layout(reduction.name, input)
        compute, options = (
            _deferred(op, keyset, input, *args, **kwargs),
            parse_options(reduction, *args, **kwargs),
        )
        return ReduxReduction.apply_at_one_level(input, compute, reduction, options)

    return kernel


def add_kernel(op: Operator, run: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keyset: KeySet, left: Tensor, right: Tensor) -> Any:
        wanted = (left.requires_grad or right.requires_grad) and torch.is_grad_enabled()
        if not wanted and only_a_device_is_left(keyset) and not (has_tangent(left) or has_tangent(right)):
            return run(left, right)
        check_layout("add", left)
        check_layout("add", right)
        return ReduxAdd.apply_at_one_level(left, right, _deferred(op, keyset, left, right))

    return kernel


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


def out_kernel(name: str, op: Operator, run: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
        direct = only_a_device_is_left(keyset)
        refuse_derivatives(
            name, [each for each in (*args, kwargs["out"]) if isinstance(each, Tensor)], direct
        )
        return run(*args, **kwargs) if direct else call_below_autograd(op, keyset, *args, **kwargs)

    return kernel
