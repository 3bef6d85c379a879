"""Attention's derivatives. Gradients come from the fused kernels.

A mask's gradient, forward mode and second derivatives are composed from our other operators. Those hold
all the scores at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.autograd import may_be_differentiated, with_derivatives_of
from torch_reduce_ops._runtime.rules import Call

from ..broadcasting import broadcast, sum_over, sum_to_shape
from .shapes import Shapes, scale_of

_redux = torch.ops.redux


def _is_grouped(shape: Sequence[int], heads: int) -> bool:
    return len(shape) > 2 and not (known(shape[-3] == 1) or known(shape[-3] == heads))


def _gathered(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """Sums over the heads and batches that shared one key or value."""
    if grad.dim() > 2 and _is_grouped(shape, grad.shape[-3]):
        grouped = *grad.shape[:-3], shape[-3], grad.shape[-3] // shape[-3], *grad.shape[-2:]
        grad = sum_over(grad.reshape(grouped), [-3]).squeeze(-3)
    return sum_to_shape(grad, shape)


class _Composed:
    """The operands, widened and with the result's leading dims, and the softmax of their scores."""

    def __init__(self, call: Call) -> None:
        self.leading, self.scale = Shapes.of(call).leading, scale_of(call)
        self.dtype, mask = widened(call.query.dtype), call.attn_mask
        self.query, self.key, self.value = map(self.spread, call[:3])
        scores = _redux.matmul(self.query, self.key.mT) * self.scale
        visible = torch.ones_like(scores, dtype=torch.bool)
        visible = visible.tril() if call.is_causal else visible
        if mask is not None and mask.dtype == torch.bool:
            visible = visible & mask
        elif mask is not None:
            visible = visible & ~(mask <= torch.finfo(mask.dtype).min)
            scores = scores + broadcast(mask.to(self.dtype), scores.shape)
        blind = ~visible.any(-1, keepdim=True)
        scores = scores.masked_fill(~visible, -torch.inf).masked_fill(blind, 0)
        self.weights: Tensor = _redux.softmax(scores, -1).masked_fill(blind, 0)

    def spread(self, tensor: Tensor) -> Tensor:
        tensor, rest = tensor.to(self.dtype), tensor.shape[-2:]
        if not (self.leading and _is_grouped(tensor.shape, self.leading[-1])):
            return broadcast(tensor, (*self.leading, *rest))
        grouped = *self.leading[:-1], tensor.shape[-3], self.leading[-1] // tensor.shape[-3], *rest
        return broadcast(tensor.unsqueeze(-3), grouped).reshape(*self.leading, *rest)

    def through_softmax(self, vector: Tensor) -> Tensor:
        """The product with its Jacobian, which is symmetric."""
        return self.weights * (vector - broadcast(sum_over(self.weights * vector, [-1]), vector.shape))


def gradients(call: Call, result: Tensor, grad: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    shapes = Shapes.of(call)
    tensors = *shapes.inputs(*call[:4]), shapes.four_dims(result), shapes.four_dims(grad)
    fused = _redux._attention_backward.default(*tensors, call.is_causal, call.scale)
    found: list[Any] = [
        _gathered(each.reshape(*shapes.leading[:-1], *each.shape[1:]), input.shape) if wanted else None
        for each, input, wanted in zip(fused, call, needed, strict=False)
    ]
    again = may_be_differentiated([*call[:4], grad])
    if not (again or needed[3]):
        return [*found, None]
    composed, grad = _Composed(call), grad.to(widened(grad.dtype))
    of_scores = composed.through_softmax(_redux.matmul(grad, composed.value.mT))
    factors = (of_scores, composed.key), (of_scores.mT, composed.query), (composed.weights.mT, grad)
    for at, scale in enumerate((composed.scale, composed.scale, 1)):
        if again and needed[at]:
            twin = _gathered(_redux.matmul(*factors[at]) * scale, call[at].shape)
            found[at] = with_derivatives_of(found[at], twin)
    return [*found, sum_to_shape(of_scores, call.attn_mask.shape) if needed[3] else None]


def tangent(call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
    composed = _Composed(call)
    of_query, of_key, of_value = (None if each is None else composed.spread(each) for each in tangents[:3])
    pairs = (of_query, composed.key), (composed.query, of_key)
    moves = [_redux.matmul(a, b.mT) * composed.scale for a, b in pairs if a is not None and b is not None]
    if tangents[3] is not None:
        moves.append(broadcast(tangents[3].to(composed.dtype), composed.weights.shape))
    parts = [] if of_value is None else [_redux.matmul(composed.weights, of_value)]
    if moves:
        parts.append(_redux.matmul(composed.through_softmax(sum(moves[1:], moves[0])), composed.value))
    return converted(sum(parts[1:], parts[0]), call.query.dtype)
