"""Attention's derivatives. The gradients of the query, key and value come from the fused backward operator.

A mask's gradient, forward mode and second derivatives are composed from our other operators. Those hold
all the scores at once, so their memory is quadratic in the length of the sequence.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.autograd import may_be_differentiated, with_derivatives_of

from ..broadcasting import broadcast, sum_over, sum_to_shape
from .shapes import AttentionCall, heads_of, key_heads_of, scale_of

_redux = torch.ops.redux


def _is_grouped(shape: Sequence[int], heads: int) -> bool:
    """Returns whether a tensor's heads must each be repeated, and not just broadcast, to make `heads`."""
    return not (known(heads_of(shape) == 1) or known(heads_of(shape) == heads))


def _sum_to_input(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns an input's gradient, by summing over the heads and batches that shared the input."""
    if grad.dim() > 2 and _is_grouped(shape, grad.shape[-3]):
        grouped = *grad.shape[:-3], shape[-3], grad.shape[-3] // shape[-3], *grad.shape[-2:]
        grad = sum_over(grad.reshape(grouped), [-3]).squeeze(-3)
    return sum_to_shape(grad, shape)


def _fused_gradients(call: AttentionCall[Tensor], result: Tensor, grad: Tensor) -> dict[str, Tensor]:
    """Returns the backward operator's gradients, not yet summed over the dims that the call broadcast."""
    batch, query_heads = result.shape[:-3], heads_of(result.shape)

    def in_four_dims(tensor: Tensor, heads: int) -> Tensor:
        if _is_grouped(tensor.shape, heads):
            tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
        last_dims = heads, *tensor.shape[-2:]
        return tensor.expand(*batch, *last_dims).reshape(math.prod(batch), *last_dims)

    query, result, grad = (in_four_dims(tensor, query_heads) for tensor in (call.query, result, grad))
    key, value = (in_four_dims(tensor, key_heads_of(call, query_heads)) for tensor in (call.key, call.value))
    mask = call.attn_mask
    if mask is not None:  # It stays broadcast over its heads, queries and keys.
        mask = in_four_dims(torch.atleast_2d(mask), heads_of(mask.shape))
    fused = _redux._attention_backward.default(
        query, key, value, mask, result, grad, call.is_causal, call.scale
    )
    return {
        name: gradient.reshape(*batch, *gradient.shape[1:])
        for name, gradient in zip(("query", "key", "value"), fused, strict=True)
    }


class _Composed:
    """Attention's `weights`, the softmax of all the scores, computed by our differentiable operators.

    Its query, key and value are widened to at least float32, and have all the result's leading dims.
    """

    def __init__(self, call: AttentionCall[Tensor], result: Tensor) -> None:
        self.result_shape, self.scale = result.shape, scale_of(call)
        self.dtype, mask = widened(call.query.dtype), call.attn_mask
        self.query, self.key, self.value = map(self.expanded, (call.query, call.key, call.value))
        scores = _redux.matmul(self.query, self.key.mT) * self.scale
        visible = torch.ones_like(scores, dtype=torch.bool)
        if call.is_causal:
            visible = visible.tril()
        if mask is not None and mask.dtype == torch.bool:
            visible = visible & mask
        elif mask is not None:
            visible = visible & ~(mask <= torch.finfo(mask.dtype).min)
            scores = scores + broadcast(mask.to(self.dtype), scores.shape)
        sees_nothing = ~visible.any(-1, keepdim=True)
        scores = scores.masked_fill(~visible, -torch.inf).masked_fill(sees_nothing, 0)
        self.weights: Tensor = _redux.softmax(scores, -1).masked_fill(sees_nothing, 0)

    def expanded(self, tensor: Tensor) -> Tensor:
        """Returns an input or its tangent, widened, and repeated to the result's leading dims."""
        tensor, shape = tensor.to(self.dtype), (*self.result_shape[:-2], *tensor.shape[-2:])
        if not _is_grouped(tensor.shape, heads_of(shape)):
            return broadcast(tensor, shape)
        grouped = *shape[:-3], tensor.shape[-3], shape[-3] // tensor.shape[-3], *shape[-2:]
        return broadcast(tensor.unsqueeze(-3), grouped).reshape(shape)

    def through_softmax(self, vector: Tensor) -> Tensor:
        """Multiplies by the softmax's Jacobian. It is symmetric, so this serves gradients and tangents."""
        return self.weights * (vector - broadcast(sum_over(self.weights * vector, [-1]), vector.shape))


def gradients(
    call: AttentionCall[Tensor], result: Tensor, grad: Tensor, needed: Collection[str]
) -> dict[str, Tensor]:
    """Returns the gradients of the `needed` inputs, given the gradient of the result."""
    input_grads = {
        name: _sum_to_input(gradient, getattr(call, name).shape)
        for name, gradient in _fused_gradients(call, result, grad).items()
        if name in needed
    }
    needs_derivatives = may_be_differentiated([call.query, call.key, call.value, call.attn_mask, grad])
    if not (needs_derivatives or "attn_mask" in needed):
        return input_grads
    composed, grad = _Composed(call, result), grad.to(widened(grad.dtype))
    scores_grad = composed.through_softmax(_redux.matmul(grad, composed.value.mT))
    # For second derivatives, each gradient is computed again from differentiable products. The returned
    # gradient keeps the fused kernel's values, and is differentiated as if it were the composed one.
    for name, left, right, scale in (
        ("query", scores_grad, composed.key, composed.scale),
        ("key", scores_grad.mT, composed.query, composed.scale),
        ("value", composed.weights.mT, grad, 1),
    ):
        if needs_derivatives and name in needed:
            composed_grad = _sum_to_input(_redux.matmul(left, right) * scale, getattr(call, name).shape)
            input_grads[name] = with_derivatives_of(input_grads[name], composed_grad)
    if call.attn_mask is not None and "attn_mask" in needed:
        input_grads["attn_mask"] = sum_to_shape(scores_grad, call.attn_mask.shape)
    return input_grads


def tangent(call: AttentionCall[Tensor], result: Tensor, tangents: Mapping[str, Tensor]) -> Tensor:
    """Returns the tangent of the result, given those of the inputs that have one."""
    composed, score_terms, terms = _Composed(call, result), [], []
    expanded, scale = composed.expanded, composed.scale
    if "query" in tangents:
        score_terms.append(_redux.matmul(expanded(tangents["query"]), composed.key.mT) * scale)
    if "key" in tangents:
        score_terms.append(_redux.matmul(composed.query, expanded(tangents["key"]).mT) * scale)
    if "attn_mask" in tangents:
        score_terms.append(broadcast(tangents["attn_mask"].to(composed.dtype), composed.weights.shape))
    if "value" in tangents:
        terms.append(_redux.matmul(composed.weights, expanded(tangents["value"])))
    if score_terms:
        weights_tangent = composed.through_softmax(sum(score_terms[1:], score_terms[0]))
        terms.append(_redux.matmul(weights_tangent, composed.value))
    return converted(sum(terms[1:], terms[0]), call.query.dtype)
