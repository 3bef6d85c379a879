"""Attention composed from our differentiable operators, for the derivatives that no fused kernel computes.

Those are a mask's gradient, forward mode and second derivatives. All the scores are held at once, so the
memory is quadratic in the length of the sequence. Packed sequences are taken as one long one, with a mask.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.elementary import TANH_SERIES_LIMIT, tanh_near_zero
from torch_reduce_ops._core.torch_private.compiler import known

from ..broadcasting import broadcast, sum_over
from . import dropout
from .call import AttentionCall, heads_of, scale_of
from .visibility import visible_keys, within_window

_redux = torch.ops.redux


def is_grouped(shape: Sequence[int], heads: int) -> bool:
    """Returns whether a tensor's heads must each be repeated, and not just broadcast, to make `heads`."""
    return not (known(heads_of(shape) == 1) or known(heads_of(shape) == heads))


def with_leading_dims(tensor: Tensor, leading: Sequence[int]) -> Tensor:
    """Returns a tensor broadcast to these batch dims and heads, with each head repeated if that is needed."""
    shape = *leading, *tensor.shape[-2:]
    if not is_grouped(tensor.shape, heads_of(shape)):
        return broadcast(tensor, shape)
    grouped = *shape[:-3], tensor.shape[-3], shape[-3] // tensor.shape[-3], *shape[-2:]
    return broadcast(tensor.unsqueeze(-3), grouped).reshape(shape)


def heads_first(call: AttentionCall[Tensor], tensor: Tensor) -> Tensor:
    """Swaps the rows and the heads of a packed tensor. A padded one has its heads first already."""
    return tensor.transpose(0, 1) if call.is_packed else tensor


def _visible_when_packed(call: AttentionCall[Tensor]) -> Tensor:
    """Returns a tensor of shape (all queries, all keys) that is True where a query sees a key."""

    def places(offsets: Tensor | None, rows: int) -> tuple[Tensor, Tensor]:
        """Returns each row's sequence, counted from 1, and its position relative to that sequence's end."""
        assert offsets is not None
        row = torch.arange(rows, device=offsets.device)
        sequence = torch.searchsorted(offsets.long().contiguous(), row, right=True)
        return sequence, row - offsets[sequence.clamp(max=len(offsets) - 1)]

    query_sequence, query_place = places(call.cu_seq_q, len(call.query))
    key_sequence, key_place = places(call.cu_seq_k, len(call.key))
    is_in_a_sequence = (query_sequence > 0) & (query_place < 0)
    is_own = (query_sequence[:, None] == key_sequence) & is_in_a_sequence[:, None]
    return is_own & within_window(key_place - query_place[:, None], call.left, call.right)


def _differentiable_tanh(x: Tensor) -> Tensor:
    """Returns a differentiable tanh(x). Unlike `torch.tanh`, it gives the same bits on every device."""
    is_small = x.abs() < TANH_SERIES_LIMIT
    up, down = _redux.softmax(torch.stack([x, -x], -1), -1).unbind(-1)
    return torch.where(is_small, tanh_near_zero(x.masked_fill(~is_small, 0)), up - down)


class Composed:
    """Holds attention's `weights`, which are the softmax of all the scores, before any dropout.

    Its query, key and value are widened to at least float32, and have all the result's leading dims, with the
    heads first. The sink is one more key, in the last column. Its value is zero, and without sinks its score
    is -inf.
    """

    def __init__(self, call: AttentionCall[Tensor], out: Tensor) -> None:
        self.call, self.scale, self.dtype = call, scale_of(call), widened(call.query.dtype)
        self.leading = out.shape[1:2] if call.is_packed else out.shape[:-2]
        self.query, self.key, self.value = map(self.expanded, (call.query, call.key, call.value))
        queries, keys, mask = self.query.shape[-2], self.key.shape[-2], call.attn_mask
        scores = _redux.matmul(self.query, self.key.mT) * self.scale
        if call.softcap:
            self.capped = _differentiable_tanh(scores * (1 / call.softcap))
            scores = self.capped * call.softcap
        if call.is_packed:
            visible = _visible_when_packed(call)
        else:
            visible = visible_keys(queries, keys, call.is_causal, call.left, call.right, mask, call.query)
        if mask is not None and mask.dtype != torch.bool:
            scores = scores + broadcast(mask.to(self.dtype), scores.shape)
        scores = self.with_sinks(scores.masked_fill(~visible, -torch.inf), call.sinks, -torch.inf)
        sees_nothing = (scores == -torch.inf).all(-1, keepdim=True)
        self.weights: Tensor = _redux.softmax(scores.masked_fill(sees_nothing, 0), -1).masked_fill(
            sees_nothing, 0
        )

    def expanded(self, tensor: Tensor) -> Tensor:
        """Returns an input or its tangent, widened, and repeated to the result's leading dims."""
        return with_leading_dims(heads_first(self.call, tensor).to(self.dtype), self.leading)

    def with_sinks(self, matrix: Tensor, sinks: Tensor | None, otherwise: float = 0.0) -> Tensor:
        """Returns the matrix with one more column, which holds the sinks if there are any."""
        shape = *matrix.shape[:-1], 1
        if sinks is None:
            return torch.cat([matrix, matrix.new_full(shape, otherwise)], -1)
        column = sinks.to(self.dtype)[..., None, None] if self.leading else sinks.to(self.dtype)
        return torch.cat([matrix, broadcast(column, shape)], -1)

    def dropped(self, matrix: Tensor) -> Tensor:
        """Applies the call's dropout to a matrix with a column for each key."""
        seeds, probability = self.call.seeds, self.call.dropout_p
        if seeds is None:
            return matrix
        seeds = seeds if self.leading else seeds[0]
        kept = dropout.kept(seeds, matrix.shape[-2], matrix.shape[-1], dropout.threshold(probability))
        return torch.where(kept, matrix * dropout.factor(probability), 0)

    def through_softcap(self, vector: Tensor) -> Tensor:
        """Multiplies by the slope of the soft cap, and by the scale."""
        if self.call.softcap:
            vector = vector * (1 - self.capped * self.capped)
        scaled: Tensor = vector * self.scale
        return scaled

    def gradients(self) -> dict[str, Tensor]:
        """Returns a backward call's gradients, with the heads first, not yet summed over broadcast dims."""
        assert self.call.grad is not None
        grad = heads_first(self.call, self.call.grad).to(self.dtype)
        weights_grad = self.with_sinks(self.dropped(_redux.matmul(grad, self.value.mT)), None)
        delta = sum_over(self.weights * weights_grad, [-1])
        if self.call.statistics_grad is not None:
            delta = delta - self.call.statistics_grad[..., 0, :, None]
        scores_grad = self.weights * (weights_grad - broadcast(delta, weights_grad.shape))
        products_grad = self.through_softcap(scores_grad[..., :-1])
        return {
            "query": _redux.matmul(products_grad, self.key),
            "key": _redux.matmul(products_grad.mT, self.query),
            "value": _redux.matmul(self.dropped(self.weights[..., :-1]).mT, grad),
            "attn_mask": scores_grad[..., :-1],
            "sink_terms": scores_grad[..., -1],
        }

    def tangents(self, tangents: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the tangents of the result and of the log-sum-exp, given those of some inputs."""
        scores = torch.zeros_like(self.weights[..., :-1])
        if "query" in tangents:
            scores = scores + _redux.matmul(self.expanded(tangents["query"]), self.key.mT)
        if "key" in tangents:
            scores = scores + _redux.matmul(self.query, self.expanded(tangents["key"]).mT)
        scores = self.through_softcap(scores)
        if "attn_mask" in tangents:
            scores = scores + broadcast(tangents["attn_mask"].to(self.dtype), scores.shape)
        scores = self.with_sinks(scores, tangents.get("sinks"))
        lse = sum_over(self.weights * scores, [-1])
        weights = self.weights * (scores - broadcast(lse, scores.shape))
        out = _redux.matmul(self.dropped(weights[..., :-1]), self.value)
        if "value" in tangents:
            out = _redux.matmul(self.dropped(self.weights[..., :-1]), self.expanded(tangents["value"])) + out
        return heads_first(self.call, out), lse.squeeze(-1)
