"""Broadcasting and undoing it, for every kind's derivatives. The sums are in the fixed order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.torch_private.autograd import function_may_return_a_view
from .._core.torch_private.compiler import known


def sum_over(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    total: Tensor = torch.ops.redux.sum.default(tensor, list(dims), True)
    return total


def sum_to_shape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes a broadcast."""
    extra = tensor.dim() - len(shape)
    grown = [
        dim
        for dim, size in enumerate(tensor.shape)
        if dim < extra or (known(shape[dim - extra] == 1) and not known(size == 1))
    ]
    return sum_over(tensor, grown).view(shape) if grown else tensor


class _Broadcast(torch.autograd.Function):
    """`expand`, whose own backward would use torch's sum."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, shape: list[int]) -> Tensor:
        return tensor.expand(shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, list[int]], output: Tensor) -> None:
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.grown_shape = tuple(inputs[0].shape), inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else sum_to_shape(grad, ctx.shape), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.expand(ctx.grown_shape)


def broadcast(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`expand`, for a backward that may be differentiated again."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.expand(shape)
    expanded: Tensor
    if function_may_return_a_view(tensor):
        expanded = _Broadcast.apply(tensor, list(shape))
    else:  # Adding -0.0 changes no bit, and its backward sums in the fixed order too.
        expanded = torch.ops.redux.add.default(tensor, tensor.new_full((), -0.0).expand(shape))
    return expanded  # type: ignore[no-any-return]
