"""The operators' Autograd kernels.

`torch.library.register_autograd` has no forward mode and does not work under torch.func, so these
apply a function of one level, as torch's own generated kernels do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._calls import parse_options
from ._derivatives import DERIVATIVES, Reduced, gradient, sum_to_shape, tangent_of_result
from ._dtypes import check_layout
from ._reductions import Reduction
from ._shapes import reduced_dims
from ._torch_private import (
    KeySet,
    Operator,
    SingleLevelFunction,
    apply_at_one_level,
    call_below_autograd,
    forward_mode_may_be_on,
    forward_mode_on,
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
        saved = input if derivative.uses_input else None, result if derivative.uses_result else None
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.reduction_name, ctx.dtype = reduction.name, result.dtype
        ctx.call = (
            input.shape,
            reduced_dims(reduction, input.dim(), options.dim),
            options.keepdim,
            options.ord,
        )
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        call = Reduced._make((*ctx.call, *ctx.saved_tensors, True))
        return gradient(ctx.reduction_name, call, grad), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor | None:
        if not ctx.dtype.is_floating_point:
            return None
        with forward_mode_on():
            call = Reduced._make((*ctx.call, *map(primal_of, ctx.saved_tensors), False))
            return tangent_of_result(ctx.reduction_name, call, tangent, ctx.dtype)


class ReduxAdd(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, compute: Compute) -> Tensor:
        result = compute()
        ctx.set_materialize_grads(False)
        ctx.input_shapes = left.shape, right.shape
        ctx.result = result.shape, result.dtype, result.device
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.input_shapes, ctx.needs_input_grad, strict=False)
        return *(
            sum_to_shape(grad, shape) if needed and grad is not None else None for shape, needed in wanted
        ), None

    @staticmethod
    def jvp(ctx: Any, left: Tensor | None, right: Tensor | None, _: None) -> Tensor:
        shape, dtype, device = ctx.result
        with forward_mode_on():
            tangents = [each.to(device, dtype) for each in (left, right) if each is not None]
            total: Tensor = torch.ops.redux.add.default(*tangents) if len(tangents) == 2 else tangents[0]
            return total.expand(shape).clone()


def _wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _deferred(op: Operator, keyset: KeySet, *args: Any, **kwargs: Any) -> Compute:
    def compute() -> Tensor:
        with torch.enable_grad(), forward_mode_on():
            result: Tensor = call_below_autograd(op, keyset, *args, **kwargs)
        return result

    return compute


def reduction_kernel(reduction: Reduction, op: Operator, run: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keyset: KeySet, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        wanted = input.requires_grad and torch.is_grad_enabled()
        if not wanted and only_a_device_is_left(keyset) and not has_tangent(input):
            return run(input, *args, **kwargs)  # Saves a second trip through the dispatcher.
        check_layout(reduction.name, input)
        compute = _deferred(op, keyset, input, *args, **kwargs)
        return apply_at_one_level(
            ReduxReduction, input, compute, reduction, parse_options(reduction, *args, **kwargs)
        )

    return kernel


def add_kernel(op: Operator, run: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keyset: KeySet, left: Tensor, right: Tensor) -> Any:
        wanted = (left.requires_grad or right.requires_grad) and torch.is_grad_enabled()
        if not wanted and only_a_device_is_left(keyset) and not (has_tangent(left) or has_tangent(right)):
            return run(left, right)
        check_layout("add", left)
        check_layout("add", right)
        return apply_at_one_level(ReduxAdd, left, right, _deferred(op, keyset, left, right))

    return kernel


def out_kernel(name: str, op: Operator, run: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, kwargs["out"]) if isinstance(each, Tensor)]
        if _wants_gradient(*tensors):
            raise RuntimeError(
                f"redux::{name}(): functions with out=... arguments don't support automatic differentiation, "
                "but one of the arguments requires grad."
            )
        direct = only_a_device_is_left(keyset)
        for tensor in tensors:
            check_layout(name, tensor)
            # Asking for a tangent leaves a node in a graph that is being traced.
            if (direct or forward_mode_may_be_on()) and has_tangent(tensor):
                raise NotImplementedError(
                    f"Trying to use forward AD with redux::{name}.out that does not support it "
                    "because it is an out= function"
                )
        return run(*args, **kwargs) if direct else call_below_autograd(op, keyset, *args, **kwargs)

    return kernel
