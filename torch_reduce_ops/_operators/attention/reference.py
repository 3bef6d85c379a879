"""Attention in elementwise torch operators, as docs/products.md writes it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.reference import in_fixed_order
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.elementary import exp
from torch_reduce_ops._core.fused import add_products

from .problem import BLOCK, Attention, AttentionProblem, Mask


def _product(left: Tensor, right: Tensor) -> Tensor:
    return add_products(left.new_zeros(*left.shape[:-1], right.shape[-1]), left, right)


def _block_sum(values: Tensor) -> Tensor:
    values = torch.nn.functional.pad(values, (0, BLOCK - values.shape[-1]))
    values = values[..., 0::2] + values[..., 1::2]
    while values.shape[-1] > 1:
        values = torch.add(*values.chunk(2, -1))
    return values


def _scores(a: Attention, query: Tensor, key: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    """Hidden ones are -inf. With them, the first key that any query of each head sees."""
    scores = _product(query, key.mT) * a.scale
    visible = torch.ones_like(scores, dtype=torch.bool).tril(a.reach - 1)
    if a.masking is Mask.BOOLEAN:
        visible &= mask.view(torch.uint8) != 0
    elif a.masking is Mask.ADDITIVE:
        visible &= ~(mask <= torch.finfo(mask.dtype).min)
        scores = scores + mask
    return scores.masked_fill(~visible, -torch.inf), visible.any(-2, True).byte().argmax(-1, True)


def _online(
    scores: Tensor, first: Tensor, rows: Tensor, factors: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`(softmax(scores) * factors) @ rows`, block by block; and the softmax's maximum and 1 / sum."""
    keys = scores.shape[-1]
    top = torch.full_like(scores[..., :1], -torch.inf)
    total, sums = torch.zeros_like(top), scores.new_zeros(*scores.shape[:-1], rows.shape[-1])
    for places in torch.arange(keys, device=scores.device).split(BLOCK):
        present, places = first + places < keys, (first + places).clamp(max=keys - 1)
        x = scores.take_along_dim(places, -1).masked_fill(~present, -torch.inf)
        before, top = top, top.fmax(x.nan_to_num(-torch.inf, torch.inf, -torch.inf).amax(-1, True))
        shift = top.masked_fill(top == -torch.inf, 0)
        fading, weights = exp(before - shift), exp(x - shift)
        total = total * fading + _block_sum(weights)
        if factors is not None:
            weights = weights * factors.take_along_dim(places, -1).masked_fill(~present, 0)
        sums = add_products(
            sums * fading, weights, rows.take_along_dim(places.mT, -2).masked_fill(~present.mT, 0)
        )
    share = (torch.ones_like(total) / total).masked_fill(total == 0, 0)
    return sums * share, shift, share


def _run(a: Attention, *tensors: Any) -> None:
    mask, (*inputs, out) = tensors[3], (*tensors[:3], tensors[4])
    query, key, value = (each.detach().to(widened(a.element)) for each in inputs)
    key, value = (each.repeat_interleave(a.group, 1) for each in (key, value))
    scores, first = _scores(a, query, key, None if mask is None else mask.detach())
    if not a.backward:
        out.copy_(_online(scores, first, value, None)[0] + 0.0)
        return
    grad, (of_query, of_key, of_value) = tensors[5].detach().to(query.dtype), tensors[6:]
    factors = _product(grad, value.mT) - in_fixed_order(grad * out.detach()).unsqueeze(-1)
    moved, shift, share = _online(scores, first, key, factors)
    of_query.copy_(moved * a.scale + 0.0)
    weights = exp(scores - shift) * share
    for result, left, right, scale in (
        (of_key, weights * factors, query, a.scale),
        (of_value, weights, grad, 1),
    ):
        # The queries of a group's heads follow each other.
        left, right = (each.unflatten(1, (-1, a.group)).flatten(2, 3) for each in (left, right))
        result.copy_(_product(left.mT, right) * scale + 0.0)


def plan(problem: AttentionProblem) -> Kernel:
    return Kernel("formula", partial(_run, problem.attention))
