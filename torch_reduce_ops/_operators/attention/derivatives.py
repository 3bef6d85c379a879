"""Attention's derivatives. The gradients of the query, key, value and sinks come from a fused operator.

A mask's gradient, forward mode and second derivatives come from `composed.py`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import converted
from torch_reduce_ops._core.operand import same_shape
from torch_reduce_ops._runtime.autograd import may_be_differentiated, with_derivatives_of
from torch_reduce_ops._runtime.rules import OPERATORS

from ..broadcasting import sum_over, sum_to_shape
from .call import AttentionCall, heads_of, key_heads_of
from .composed import Composed, heads_first, is_grouped

_FUSED = "query", "key", "value", "sinks"


def _refuse_a_cache(call: AttentionCall[Tensor]) -> None:
    if call.seqused_k is not None:
        raise RuntimeError(
            "redux::varlen_attn: seqused_k is for inference only, so this call has no gradient"
        )


def _sum_to_input(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns an input's gradient, by summing over the heads and batches that shared the input."""
    if grad.dim() > 2 and is_grouped(shape, grad.shape[-3]):
        grouped = *grad.shape[:-3], shape[-3], grad.shape[-3] // shape[-3], *grad.shape[-2:]
        grad = sum_over(grad.reshape(grouped), [-3]).squeeze(-3)
    return sum_to_shape(grad, shape)


def _sum_to_sinks(grad: Tensor, sinks: Tensor) -> Tensor:
    """Returns the sinks' gradient, given one for each head of each sequence."""
    return sum_to_shape(torch.atleast_1d(grad), sinks.shape)


def _padded_gradients(call: Any) -> list[Tensor]:
    """Calls the backward operator on a padded batch, for which it needs every tensor in four dims."""
    leading = call.out.shape[:-2]
    batch, query_heads = leading[:-1], heads_of(call.out.shape)

    def in_four_dims(tensor: Tensor, heads: int) -> Tensor:
        if len(batch) == 1 and same_shape(tensor.shape[:-2], (*batch, heads)):
            return tensor
        if is_grouped(tensor.shape, heads):
            tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
        last_dims = heads, *tensor.shape[-2:]
        return tensor.expand(*batch, *last_dims).reshape(math.prod(batch), *last_dims)

    tensors = {}
    for name, tensor in call._asdict().items():
        if name in ("key", "value"):
            tensors[name] = in_four_dims(tensor, key_heads_of(call, query_heads))
        elif name in ("sinks", "seeds") and tensor is not None:
            tensors[name] = tensor.expand(*batch, query_heads).reshape(math.prod(batch), query_heads)
        elif (
            name == "attn_mask" and tensor is not None
        ):  # It stays broadcast over its heads, queries and keys.
            tensors[name] = in_four_dims(torch.atleast_2d(tensor), heads_of(tensor.shape))
        elif isinstance(tensor, Tensor):
            tensors[name] = in_four_dims(tensor, query_heads)
    *grads, sink_terms = OPERATORS["_attention_gradients"](call._replace(**tensors, enable_gqa=True))
    if len(batch) != 1:
        grads = [grad.reshape(*batch, *grad.shape[1:]) for grad in grads]
    for position, tensor in enumerate((call.query, call.key, call.value)):
        grads[position] = _sum_to_input(grads[position], tensor.shape)
    return [*grads, sink_terms if call.sinks is None else sink_terms.reshape(*leading, call.out.shape[-2])]


def gradients(call: Any, needed: Collection[str]) -> dict[str, Tensor]:
    """Returns the gradients of the `needed` inputs. The call has the results too, and their gradients."""
    _refuse_a_cache(call)
    fused = OPERATORS["_varlen_attn_gradients"](call) if call.is_packed else _padded_gradients(call)
    grads = {name: grad for name, grad in zip(_FUSED, fused, strict=True) if name in needed}
    if "sinks" in needed:
        grads["sinks"] = _sum_to_sinks(sum_over(grads["sinks"], [-1]).squeeze(-1), call.sinks)

    inputs = call.query, call.key, call.value, call.attn_mask, call.sinks, call.grad, call.statistics_grad
    needs_derivatives = may_be_differentiated(inputs)
    if not (needs_derivatives or "attn_mask" in needed):
        return grads
    lse_grad = None if call.statistics_grad is None else call.statistics_grad[..., 0, :]
    composed = Composed(call, call.out).gradients(call.grad, lse_grad)
    # For second derivatives, a gradient keeps the fused kernel's values, and is differentiated as if it were
    # the composed one.
    for name in list(grads) if needs_derivatives else ():
        if name == "sinks":
            again = _sum_to_sinks(composed[name], call.sinks)
        else:
            again = heads_first(
                call, _sum_to_input(composed[name], heads_first(call, getattr(call, name)).shape)
            )
        grads[name] = with_derivatives_of(grads[name], again)
    if "attn_mask" in needed:
        grads["attn_mask"] = sum_to_shape(composed["attn_mask"], call.attn_mask.shape)
    return grads


def tangents_of_results(
    call: AttentionCall[Tensor], out: Tensor, tangents: Mapping[str, Tensor]
) -> list[Tensor]:
    """Returns the tangents of the result and of the statistics, of which only the log-sum-exp is public."""
    _refuse_a_cache(call)
    out_tangent, lse_tangent = Composed(call, out).tangents(tangents)
    zeros = torch.zeros_like(lse_tangent)
    return [converted(out_tangent, call.query.dtype), torch.stack([lse_tangent, zeros, zeros], -2)]
