"""Attention for the `reference` backend, which defines its bits with elementwise torch operators.

It follows docs/attention.md, whose names it uses. Each query counts its keys from the first that it sees. So
a block of keys is gathered for each query separately, and then all queries take the same steps.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._backends.reference import in_fixed_order
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.elementary import exp, log, tanh
from torch_reduce_ops._core.fused import add_products, fma
from torch_reduce_ops._core.program import Program

from . import dropout
from .problem import KEYS_PER_BLOCK, KEYS_PER_SPLIT, TERMS_PER_PIECE, Attention, AttentionProblem, Sequences
from .visibility import visible_keys

Tensors = Mapping[str, Tensor]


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


def _shift(row_max: Tensor) -> Tensor:
    """Returns what the softmax subtracts from the scores. Subtracting -inf from itself would give NaN."""
    return row_max.masked_fill(row_max == -torch.inf, 0)


class _State(NamedTuple):
    """The softmax over some of each query's keys."""

    row_max: Tensor
    row_sum: Tensor
    total: Tensor  # The weighted sum of the values.

    def merged_with(self, later: _State) -> _State:
        row_max = self.row_max.fmax(later.row_max)
        own_factor, later_factor = (exp(state.row_max - _shift(row_max)) for state in (self, later))
        row_sum = fma(later.row_sum, later_factor, self.row_sum * own_factor)
        return _State(row_max, row_sum, fma(later.total, later_factor, self.total * own_factor))


class _Scores:
    """The scores of sequences of one length, and each query's span: its first visible key to its last."""

    def __init__(self, attention: Attention, tensors: Tensors) -> None:
        self.query, self.key, self.value = (
            tensors[name].to(widened(attention.element)).repeat_interleave(copies, 1)
            for name, copies in (("query", 1), ("key", attention.group_size), ("value", attention.group_size))
        )
        weighting, mask = attention.weighting, tensors.get("mask")
        queries, self.keys = self.query.shape[-2], self.key.shape[-2]
        scores = _product(self.query, self.key.mT) * weighting.scale
        if weighting.softcap:
            self.capped = tanh(scores * (1 / weighting.softcap))
            scores = self.capped * weighting.softcap
        if mask is not None and mask.is_floating_point():
            scores = scores + mask
        elif mask is not None:
            mask = mask.view(torch.uint8) != 0
        is_causal, left, right = attention.visibility[:3]
        self.visible = visible_keys(queries, self.keys, is_causal, left, right, mask, scores).expand_as(
            scores
        )
        self.scores = scores.masked_fill(~self.visible, -torch.inf)
        self.kept = torch.ones_like(self.visible)
        if "seeds" in tensors:
            self.kept = dropout.kept(
                tensors["seeds"][..., 0, 0], queries, self.keys, weighting.dropout_threshold
            )
        # A query that sees no key has `first == keys` and `end == 0`.
        self.first = (self.visible.cumsum(-1) == 0).sum(-1, keepdim=True)
        self.end = self.keys - (self.visible.flip(-1).cumsum(-1) == 0).sum(-1, keepdim=True)

    def blocks(self, size: int) -> Iterator[_Block]:
        """Yields each query's keys, `size` at a time."""
        longest_span = max(int((self.end - self.first).max()), 0)
        for start in range(0, longest_span, size):
            places = self.first + torch.arange(
                start, min(start + size, longest_span), device=self.first.device
            )
            yield _Block(start, places.clamp(max=self.keys - 1), is_past_the_end=places >= self.end)


class _Block(NamedTuple):
    start: int  # Counted from each query's first key.
    key_index: Tensor  # (batch, heads, queries, keys of the block)
    is_past_the_end: Tensor

    def columns_of(self, matrix: Tensor, padding: float) -> Tensor:
        return matrix.take_along_dim(self.key_index, -1).masked_fill(self.is_past_the_end, padding)

    def accumulate(self, total: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
        """Returns `total` plus the block's keys or values, which it takes from `rows`, times `weights`."""
        for column in range(weights.shape[-1]):
            row = rows.take_along_dim(self.key_index[..., column, None], -2)
            row = row.masked_fill(self.is_past_the_end[..., column, None], 0)
            total = fma(weights[..., column, None], row, total)
        return total


def _forward(attention: Attention, tensors: Tensors) -> None:
    scores = _Scores(attention, tensors)
    zeros = torch.zeros_like(scores.first, dtype=scores.query.dtype)
    merged = split = empty = _State(zeros - torch.inf, zeros, zeros.new_zeros(tensors["out"].shape))
    for block in scores.blocks(KEYS_PER_BLOCK):
        if block.start % KEYS_PER_SPLIT == 0:
            merged, split = merged.merged_with(split), empty
        block_scores = block.columns_of(scores.scores, -torch.inf)
        row_max = split.row_max.fmax(
            block_scores.nan_to_num(-torch.inf, torch.inf, -torch.inf).amax(-1, True)
        )
        rescale, weights = exp(split.row_max - _shift(row_max)), exp(block_scores - _shift(row_max))
        kept_weights = weights.masked_fill(~block.columns_of(scores.kept, False), 0)
        total = block.accumulate(split.total * rescale, kept_weights, scores.value)
        split = _State(row_max, split.row_sum * rescale + _block_sum(weights), total)
    merged = merged.merged_with(split)
    if "sinks" in tensors:
        merged = merged.merged_with(_State(tensors["sinks"].to(zeros.dtype), zeros + 1, empty.total))

    is_empty = merged.row_sum == 0
    inverse_sum = ((zeros + 1) / merged.row_sum).masked_fill(is_empty, 0)
    lse = (merged.row_max + log(merged.row_sum)).masked_fill(is_empty, -torch.inf)
    # Adding 0.0 turns -0.0 into +0.0. The sign could otherwise depend on how many hidden keys were skipped.
    tensors["out"].copy_(merged.total * inverse_sum * attention.weighting.dropout_factor + 0.0)
    tensors["statistics"].copy_(torch.cat([lse + 0.0, _shift(merged.row_max) + 0.0, inverse_sum], -1).mT)


def _pieces_of_queries(first: Tensor, end: Tensor, has_gradient: Tensor) -> Iterator[slice]:
    """Yields the pieces in which one head's queries are added to the gradients of the keys and values."""
    run_starts, keys_seen = [], 0
    for query, (first_key, end_key) in enumerate(zip(first.tolist(), end.tolist(), strict=True)):
        if keys_seen <= first_key < end_key:
            run_starts.append(query)
        keys_seen = max(keys_seen, end_key)
    counts = (has_gradient & (first < end)).tolist()
    for start, stop in pairwise([*run_starts, len(counts)]):
        origin = next((query for query in range(start, stop) if counts[query]), stop)
        for begin in range(origin, stop, TERMS_PER_PIECE):
            yield slice(begin, min(begin + TERMS_PER_PIECE, stop))


def _backward(attention: Attention, tensors: Tensors) -> None:
    scores, weighting = _Scores(attention, tensors), attention.weighting
    grad, (_, shift, inverse_sum) = (
        tensors["grad"].to(scores.query.dtype),
        tensors["statistics"].mT.split(1, -1),
    )
    delta, has_gradient = torch.zeros_like(shift), (grad != 0).any(-1)
    if attention.value_size:
        delta = delta + in_fixed_order(grad * tensors["out"]).unsqueeze(-1)
    if "statistics_grad" in tensors:
        lse_grad = tensors["statistics_grad"][..., 0, :]
        delta, has_gradient = delta - lse_grad.unsqueeze(-1), has_gradient | (lse_grad != 0)
    if "sinks" in tensors:
        sink_weight = exp(tensors["sinks"].to(grad.dtype) - shift) * inverse_sum
        tensors["sink_terms"].copy_(-(sink_weight * delta).mT + 0.0)

    weights = (exp(scores.scores - shift) * inverse_sum).masked_fill(~scores.visible, 0)
    weights_grad = (_product(grad, scores.value.mT) * weighting.dropout_factor).masked_fill(~scores.kept, 0)
    scores_grad = weights * (weights_grad - delta)
    if weighting.softcap:
        scores_grad = scores_grad * (1 - scores.capped * scores.capped)
    scores_grad, weights = scores_grad.masked_fill(~scores.visible, 0), weights.masked_fill(~scores.kept, 0)

    query_total = zeros = torch.zeros_like(scores.query)
    for piece in scores.blocks(TERMS_PER_PIECE):
        query_total = query_total + piece.accumulate(zeros, piece.columns_of(scores_grad, 0), scores.key)
    key_total, value_total = (grad.new_zeros(tensors[name].shape) for name in ("key", "value"))
    for batch in range(len(grad)):
        for head in range(attention.heads):
            own, shared = (batch, head), (batch, head // attention.group_size)
            for rows in _pieces_of_queries(scores.first[own][:, 0], scores.end[own][:, 0], has_gradient[own]):
                key_total[shared] += _product(scores_grad[own][rows].T, scores.query[own][rows])
                value_total[shared] += _product(weights[own][rows].T, grad[own][rows])
    tensors["query_grad"].copy_(query_total * weighting.scale + 0.0)
    tensors["key_grad"].copy_(key_total * weighting.scale + 0.0)
    tensors["value_grad"].copy_(value_total * weighting.dropout_factor + 0.0)


def _each_sequence(sequences: Sequences, tensors: Tensors) -> Iterator[Tensors]:
    """Yields the tensors of each packed sequence. Queries outside all of them make two that have no keys."""
    query_offsets = [0, *tensors["query_offsets"].tolist(), sequences.queries]
    for number, (start, stop) in enumerate(pairwise(query_offsets), -1):
        key_rows = slice(0)
        if 0 <= number < sequences.number:
            first_key, end_key = (
                (0, 0) if sequences.page_size else tensors["key_offsets"][number : number + 2]
            )
            length = int(tensors["key_lengths"][number] if "key_lengths" in tensors else end_key - first_key)
            key_rows = slice(int(first_key), int(first_key) + length)
        own = {}
        for name, tensor in tensors.items():
            if name in ("key", "value") and sequences.page_size:
                page_count = -(-key_rows.stop // sequences.page_size)
                used = tensors["page_table"][number, :page_count].long() if page_count else slice(0)
                own[name] = tensor[used].transpose(0, 1).flatten(1, 2)[None, :, key_rows]
            elif name in ("key", "value", "key_grad", "value_grad"):
                own[name] = tensor[:, :, key_rows]
            elif name in ("query", "out", "grad", "query_grad"):
                own[name] = tensor[:, :, start:stop]
            elif name in ("statistics", "statistics_grad", "sink_terms"):
                own[name] = tensor[..., start:stop]
            elif name == "sinks":
                own[name] = tensor
        if start < stop:
            yield own


def _run(attention: Attention, *buffers: Any) -> None:
    """Computes the results. `buffers` are the tensors that `attention.buffers` names."""
    named = zip(attention.buffers, buffers, strict=True)
    tensors = {name: buffer.detach() for name, buffer in named if buffer is not None}
    if "sink_terms" in tensors:
        tensors["sink_terms"] = tensors["sink_terms"].view(attention.batch, attention.heads, 1, -1)
    compute = _backward if attention.backward else _forward
    if not attention.sequences.is_packed:
        compute(attention, tensors)
        return
    if attention.backward:  # Keys that no query sees have no gradient.
        tensors["key_grad"].zero_()
        tensors["value_grad"].zero_()
    for sequence in _each_sequence(attention.sequences, tensors):
        compute(attention, sequence)


def plan(problem: AttentionProblem) -> Program:
    return Program.of_one_step("formula", partial(_run, problem.attention), *problem.attention.buffers)
