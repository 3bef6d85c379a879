"""Broadcasting and its gradient, for the derivatives of every kind.

The gradient of a broadcast is a sum. torch's own would add in an order that depends on the shape, so these
functions use `redux.sum`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.torch_private.autograd import function_may_return_a_view
from .._core.torch_private.compiler import known


def sum_over(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """Returns the sum over `dims`, which stay in the result with size 1."""
    total: Tensor = torch.ops.redux.sum.default(tensor, list(dims), True)
    return total


def sum_to_shape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns the gradient of a broadcast from `shape`, given the gradient of its result."""
    new_dims = tensor.dim() - len(shape)
    broadcast_dims = [
        dim
        for dim, size in enumerate(tensor.shape)
        if dim < new_dims or (known(shape[dim - new_dims] == 1) and not known(size == 1))
    ]
    return sum_over(tensor, broadcast_dims).view(shape) if broadcast_dims else tensor


class _Broadcast(torch.autograd.Function):
    """`Tensor.expand`, with a backward that sums with `redux.sum`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, shape: list[int]) -> Tensor:
        return tensor.expand(shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, list[int]], output: Tensor) -> None:
        ctx.set_materialize_grads(False)
        ctx.input_shape, ctx.result_shape = tuple(inputs[0].shape), inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else sum_to_shape(grad, ctx.input_shape), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.expand(ctx.result_shape)


def broadcast(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns `tensor.expand(shape)`, for use in a backward that may itself be differentiated."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.expand(shape)
    if function_may_return_a_view(tensor):
        return _Broadcast.apply(tensor, list(shape))  # type: ignore[no-any-return]
    # Here an autograd.Function may not return a view. Adding -0.0 broadcasts without changing a bit, and the
    # backward of our `add` uses `redux.sum` too.
    return torch.ops.redux.add.default(tensor, tensor.new_full((), -0.0).expand(shape))  # type: ignore[no-any-return]
