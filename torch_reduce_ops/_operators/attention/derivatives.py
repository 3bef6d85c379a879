"""Attention's derivatives. The gradients of the query, key, value and sinks come from a fused operator.

A mask's gradient, forward mode, and the fused operator's own derivatives come from `composed.py`. They are
computed only once they are asked for, since they hold all the scores.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import converted
from torch_reduce_ops._core.operand import same_shape
from torch_reduce_ops._runtime.rules import OPERATORS

from ..broadcasting import broadcast, sum_over, sum_to_shape
from .call import AttentionCall, heads_of, key_heads_of
from .composed import Composed, heads_first, is_grouped, with_leading_dims

_FUSED = "query", "key", "value", "sinks"
# The composed gradients are computed from these inputs alone, and not from the forward pass's results.
_INPUTS_OF_GRADIENTS = *_FUSED, "attn_mask", "grad", "statistics_grad"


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


def _padded_gradients(call: Any) -> list[Tensor]:
    """Calls the backward operator on a padded batch, for which it needs every tensor in four dims."""
    leading = call.out.shape[:-2]
    batch, query_heads = leading[:-1], heads_of(call.out.shape)

    def in_four_dims(tensor: Tensor, heads: int) -> Tensor:
        if len(batch) == 1 and same_shape(tensor.shape[:-2], (*batch, heads)):
            return tensor
        return with_leading_dims(tensor, (*batch, heads)).reshape(math.prod(batch), heads, *tensor.shape[-2:])

    tensors = {}
    for name, tensor in call._asdict().items():
        if not isinstance(tensor, Tensor):
            continue
        if name in ("key", "value"):
            tensors[name] = in_four_dims(tensor, key_heads_of(call, query_heads))
        elif name in ("sinks", "seeds"):
            tensors[name] = broadcast(tensor, (*batch, query_heads)).reshape(math.prod(batch), query_heads)
        elif name == "attn_mask":  # It stays broadcast over its heads, queries and keys.
            tensors[name] = in_four_dims(torch.atleast_2d(tensor), heads_of(tensor.shape))
        else:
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
        for_each_head = torch.atleast_1d(sum_over(grads["sinks"], [-1]).squeeze(-1))
        grads["sinks"] = sum_to_shape(for_each_head, call.sinks.shape)
    if "attn_mask" in needed:
        grads["attn_mask"] = sum_to_shape(
            Composed(call, call.out).gradients()["attn_mask"], call.attn_mask.shape
        )
    return grads


def _composed_gradients(call: Any, names: Sequence[str], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Returns what a backward operator does, from differentiable operators, with these inputs replaced."""
    call = call._replace(**dict(zip(names, tensors, strict=True)))
    composed, results = Composed(call, call.out).gradients(), []
    for name in ("query", "key", "value"):
        tensor = getattr(call, name)
        summed = _sum_to_input(composed[name], heads_first(call, tensor).shape)
        results.append(converted(heads_first(call, summed), tensor.dtype))
    return (*results, composed["sink_terms"]) if call.sinks is not None else tuple(results)


def gradients_of_gradients(
    call: Any, grads: Sequence[Tensor | None], needed: Collection[str]
) -> dict[str, Tensor]:
    """Returns the gradients of a backward operator's `needed` inputs, given those of its results."""
    names, is_recorded = [name for name in _INPUTS_OF_GRADIENTS if name in needed], torch.is_grad_enabled()
    with torch.enable_grad():
        # Each view is a node of its own, even if two inputs are one tensor or one is made from another.
        inputs = [getattr(call, name).view_as(getattr(call, name)) for name in names]
        results = _composed_gradients(call, names, *inputs)
    used = [
        (result, grad)
        for result, grad in zip(results, grads, strict=False)
        if grad is not None and result.requires_grad
    ]
    if not used:
        return {}
    used_results, used_grads = zip(*used, strict=True)
    input_grads = torch.autograd.grad(
        used_results, inputs, used_grads, create_graph=is_recorded, allow_unused=True
    )
    return dict(zip(names, input_grads, strict=True))


def tangents_of_gradients(call: Any, tangents: Mapping[str, Tensor]) -> list[Tensor]:
    """Returns the tangents of a backward operator's results, given those of some inputs.

    Forward mode cannot be nested. But a vector-Jacobian product is linear in the vector, so its own
    vector-Jacobian product is the Jacobian times the tangents.
    """
    names = [name for name in _INPUTS_OF_GRADIENTS if name in tangents]
    inputs = [getattr(call, name) for name in names]
    results, pull_back = torch.func.vjp(partial(_composed_gradients, call, names), *inputs)[:2]
    push_forward = torch.func.vjp(pull_back, tuple(map(torch.zeros_like, results)))[1]
    (result_tangents,) = push_forward(tuple(tangents[name] for name in names))
    return [
        *result_tangents,
        *([results[0].new_zeros(0, dtype=call.statistics.dtype)] if call.sinks is None else []),
    ]


def tangents_of_results(
    call: AttentionCall[Tensor], out: Tensor, tangents: Mapping[str, Tensor]
) -> list[Tensor]:
    """Returns the tangents of the result and of the statistics, of which only the log-sum-exp is public."""
    _refuse_a_cache(call)
    out_tangent, lse_tangent = Composed(call, out).tangents(tangents)
    zeros = torch.zeros_like(lse_tangent)
    return [converted(out_tangent, call.query.dtype), torch.stack([lse_tangent, zeros, zeros], -2)]
