"""Attention for the `reference` backend, which defines its bits with elementwise torch operators.

It follows docs/products.md: an online softmax over blocks of KEYS_PER_BLOCK keys, as in FlashAttention. A key
is *hidden* from a query that may not attend to it. Blocks are counted from the first key that any query of
the head sees, so hidden padding on the left changes no bit.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends.reference import in_fixed_order
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.elementary import exp
from torch_reduce_ops._core.fused import add_products
from torch_reduce_ops._core.program import Program

from .problem import KEYS_PER_BLOCK, Attention, AttentionProblem


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right`, accumulated from zero in ascending order, with fused multiply-adds."""
    return add_products(left.new_zeros(*left.shape[:-1], right.shape[-1]), left, right)


def _block_sum(weights: Tensor) -> Tensor:
    """Sums a block's weights: neighbours in pairs, then the upper half onto the lower until one is left.

    Every backend adds in this order. For eight weights it would be `((0+1) + (4+5)) + ((2+3) + (6+7))`.
    """
    weights = torch.nn.functional.pad(weights, (0, KEYS_PER_BLOCK - weights.shape[-1]))
    weights = weights[..., 0::2] + weights[..., 1::2]
    while weights.shape[-1] > 1:
        weights = torch.add(*weights.chunk(2, -1))
    return weights


def _scores(attention: Attention, query: Tensor, key: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the scores, with -inf for hidden keys, and for each head the first key that any query sees."""
    scores = _product(query, key.mT) * attention.scale
    visible = torch.ones_like(scores, dtype=torch.bool).tril(attention.causal_offset - 1)
    if mask is not None and attention.mask_element == torch.uint8:
        visible &= mask.view(torch.uint8) != 0
    elif mask is not None:
        visible &= ~(mask <= torch.finfo(mask.dtype).min)
        scores = scores + mask
    return scores.masked_fill(~visible, -torch.inf), visible.any(-2, True).byte().argmax(-1, True)


def _online_softmax(
    scores: Tensor, first_key: Tensor, rows: Tensor, factors: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `(softmax(scores) * factors) @ rows`, taken a block of keys at a time from `first_key` on.

    It also returns each query's `shift`, which the softmax subtracts from its scores, and `inverse_sum`,
    which is 1 over the sum of its weights. `rows` are the values in the forward pass, where `factors` is
    None. In the backward pass they are the keys.
    """
    keys = scores.shape[-1]
    row_max = torch.full_like(scores[..., :1], -torch.inf)
    row_sum, total = torch.zeros_like(row_max), scores.new_zeros(*scores.shape[:-1], rows.shape[-1])
    for block in torch.arange(keys, device=scores.device).split(KEYS_PER_BLOCK):
        is_padding, indices = first_key + block >= keys, (first_key + block).clamp(max=keys - 1)
        block_scores = scores.take_along_dim(indices, -1).masked_fill(is_padding, -torch.inf)
        block_max = block_scores.nan_to_num(-torch.inf, torch.inf, -torch.inf).amax(-1, True)
        old_max, row_max = row_max, row_max.fmax(block_max)
        shift = row_max.masked_fill(row_max == -torch.inf, 0)
        rescale, weights = exp(old_max - shift), exp(block_scores - shift)
        row_sum = row_sum * rescale + _block_sum(weights)
        if factors is not None:
            weights = weights * factors.take_along_dim(indices, -1).masked_fill(is_padding, 0)
        block_rows = rows.take_along_dim(indices.mT, -2).masked_fill(is_padding.mT, 0)
        total = add_products(total * rescale, weights, block_rows)
    inverse_sum = (torch.ones_like(row_sum) / row_sum).masked_fill(row_sum == 0, 0)
    return total * inverse_sum, shift, inverse_sum


def _run(attention: Attention, *buffers: Any) -> None:
    """Computes the result, or the three gradients. `buffers` are the tensors that `attention.buffers` names.

    Adding 0.0 to each result turns -0.0 into +0.0. Other backends skip wholly hidden blocks, which could
    otherwise change the sign of a zero.
    """
    tensors = {
        name: buffer.detach()
        for name, buffer in zip(attention.buffers, buffers, strict=True)
        if buffer is not None
    }
    query, key, value = (tensors[name].to(widened(attention.element)) for name in ("query", "key", "value"))
    key, value = (tensor.repeat_interleave(attention.group_size, 1) for tensor in (key, value))
    scores, first_key = _scores(attention, query, key, tensors.get("mask"))
    if not attention.backward:
        tensors["out"].copy_(_online_softmax(scores, first_key, value, None)[0] + 0.0)
        return
    grad = tensors["grad"].to(query.dtype)
    # The scores' gradient is the softmax times these factors.
    factors = _product(grad, value.mT) - in_fixed_order(grad * tensors["out"]).unsqueeze(-1)
    query_grad, shift, inverse_sum = _online_softmax(scores, first_key, key, factors)
    tensors["query_grad"].copy_(query_grad * attention.scale + 0.0)

    def over_queries(left: Tensor, right: Tensor) -> Tensor:
        """Returns `left.mT @ right`, accumulated head by head over the query heads that share a key head."""
        left, right = (side.unflatten(1, (-1, attention.group_size)).flatten(2, 3) for side in (left, right))
        return _product(left.mT, right)

    weights = exp(scores - shift) * inverse_sum
    tensors["key_grad"].copy_(over_queries(weights * factors, query) * attention.scale + 0.0)
    tensors["value_grad"].copy_(over_queries(weights, grad) + 0.0)


def plan(problem: AttentionProblem) -> Program:
    return Program.of_one_step("formula", partial(_run, problem.attention), *problem.attention.buffers)
