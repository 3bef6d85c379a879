"""Attention and its gradients, as docs/attention.md writes them.

`Sequence` holds the formulas for one sequence. `padded` and `packed` cut their arguments into sequences.
No two queries share any work here: each gathers its own keys, from the first that it sees.
"""

import itertools
import math
from fractions import Fraction
from functools import cache

import numpy as np
import torch

from .common import fixed_order, to_numpy, to_torch
from .products import chain, wide
from .rows import exp, log

BLOCK, SPLIT, PIECE = 64, 1024, 256
HIDING_ENTRY = -8192


@cache
def tanh_coefficients(count):
    """Returns -1/3, 2/15 and so on. They follow from the equation tanh' = 1 - tanh²."""
    series = [Fraction(1)]
    for n in range(1, count + 1):
        series.append(-sum(series[i] * series[n - 1 - i] for i in range(n)) / (2 * n + 1))
    return [float(coefficient) for coefficient in series[1:]]


def tanh(u):
    number = u.dtype.type
    a = np.abs(u)
    z = a * a
    *lower, highest = tanh_coefficients(16 if u.dtype == np.float64 else 7)
    polynomial = number(highest)
    for coefficient in reversed(lower):
        polynomial = polynomial * z + number(coefficient)
    e = exp(-2 * a)
    return np.copysign(np.where(a < 0.5, a + a * (z * polynomial), (1 - e) / (1 + e)), u)


def block_sum(weights):
    """Adds the 64 weights in the last dim."""
    level = weights[..., 0::2] + weights[..., 1::2]
    for half in (16, 8, 4, 2, 1):
        level = level[..., :half] + level[..., half:]
    return level[..., 0]


def zero_for_minus_infinity(maximum):
    return np.where(maximum == -np.inf, maximum.dtype.type(0), maximum)


def weighted_sum(weights, rows, start=None):
    """Accumulates `weights[..., j] * rows[..., j, :]` over `j`."""
    return chain(weights[..., None, :], rows, None if start is None else start[..., None, :])[..., 0, :]


def merge(state, other):
    """Returns the merge of two states, each a maximum, a sum of weights and a weighted sum of values."""
    (old_max, old_sum, old_out), (other_max, other_sum, other_out) = state, other
    new_max = np.fmax(old_max, other_max)
    shift = zero_for_minus_infinity(new_max)
    a, b = exp(old_max - shift)[..., None], exp(other_max - shift)[..., None]
    new_sum = weighted_sum(b, other_sum[..., None, None], old_sum[..., None] * a)[..., 0]
    return new_max, new_sum, weighted_sum(b, other_out[..., None, :], old_out * a)


@np.errstate(all="ignore")
def visible_keys(shape, attn_mask, is_causal, window_size):
    """Returns whether each query sees each key, in the shape (..., queries, keys)."""
    queries, keys = shape[-2:]
    i, j = np.arange(queries)[:, None], np.arange(keys)
    own_place, (left, right) = i + keys - queries, window_size
    visible = np.ones(shape, bool)
    if is_causal:
        visible &= j <= i
    if left >= 0:
        visible &= own_place - j <= left
    if right >= 0:
        visible &= j - own_place <= right
    if attn_mask is None:
        return visible
    if attn_mask.dtype == torch.bool:
        return visible & to_numpy(attn_mask)
    entries = np.where(visible, wide(attn_mask), -np.inf)
    largest = np.fmax.reduce(entries, -1, keepdims=True, initial=-np.inf)
    is_lowest = entries <= torch.finfo(attn_mask.dtype).min
    return ~(is_lowest | ((entries <= HIDING_ENTRY) & (entries <= 2 * largest)))


def kept_weights(seeds, queries, keys, dropout_p):
    """Returns whether dropout keeps each weight, in the shape (*seeds.shape, queries, keys)."""
    u32, seeds = np.uint32, to_numpy(seeds)[..., None, None]
    low, high = (seeds & 0xFFFFFFFF).astype(u32), (seeds >> 32).astype(u32)
    i, j = np.arange(queries, dtype=u32)[:, None], np.arange(keys, dtype=u32)
    h = low + i * u32(0x9E3779B1) + j * u32(0x85EBCA77)
    h = (h ^ (h >> 16)) * u32(0x7FEB352D) + high + i * u32(0xC2B2AE3D)
    h = (h ^ (h >> 15)) * u32(0x846CA68B)
    return h >= u32(min(math.floor(dropout_p * 2**32), 2**32 - 1))


class Sequence:
    """Computes the attention of one sequence, and then its gradients on request.

    `query`, `key` and `value` are wide arrays of (heads, length, size), with a head of keys and of values for
    each head of queries. `visible`, `added` and `kept` are (heads, queries, keys), and `sinks` is (heads,).
    """

    def __init__(self, query, key, value, visible, scale, softcap, sinks, added=None, kept=None, dropout_p=0):
        number = query.dtype.type
        self.query, self.key, self.value = query, key, value
        self.visible, self.kept, self.sinks = visible, kept, sinks
        self.scale = number(1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale)
        self.dropout_factor = number(0 if dropout_p == 1 else 1 / (1 - dropout_p))
        places = np.arange(key.shape[1])
        self.end = np.where(visible, places + 1, 0).max(-1, initial=0)
        self.first = np.minimum(np.where(visible, places, len(places)).min(-1, initial=len(places)), self.end)

        scores, self.tanh = chain(query, key.swapaxes(1, 2)) * self.scale, None
        if softcap is not None:
            self.tanh = tanh(scores * number(1 / softcap))
            scores = self.tanh * number(softcap)
        self.scores = np.where(visible, scores if added is None else scores + added, number(-np.inf))

        maximum, total, out = self.merged_state()
        self.shift, self.inverse_sum = zero_for_minus_infinity(maximum), np.where(total == 0, 0, 1 / total)
        self.out = out * self.inverse_sum[..., None] * self.dropout_factor + 0
        self.lse = np.where(total == 0, -np.inf, maximum + log(total)) + 0

    def own_places(self, part):
        """Returns each query's keys, cut into parts of this length: (heads, queries, parts, length).

        Past a query's last key, the index is -1. A single part is cut short after the last block in use.
        """
        longest = int((self.end - self.first).max(initial=1))
        parts, length = math.ceil(longest / part), min(part, math.ceil(longest / BLOCK) * BLOCK)
        places = self.first[..., None] + np.arange(parts * length)
        return np.where(places < self.end[..., None], places, -1).reshape(*self.first.shape, parts, length)

    @staticmethod
    def entries_at(places, entries, filler):
        """Gathers from (heads, queries, keys). The index -1 gives the filler."""
        entries = np.pad(entries, [(0, 0), (0, 0), (0, 1)], constant_values=filler)
        heads, queries = np.indices(entries.shape[:2])[..., None, None]
        return entries[heads, queries, places]

    @staticmethod
    def rows_at(places, rows):
        """Gathers from (heads, keys, size). The index -1 gives zeros."""
        rows = np.pad(rows, [(0, 0), (0, 1), (0, 0)])
        return rows[np.arange(len(rows))[:, None, None, None], places]

    def empty_state(self, shape):
        dtype, size = self.query.dtype, self.value.shape[-1]
        return np.full(shape, -np.inf, dtype), np.zeros(shape, dtype), np.zeros((*shape, size), dtype)

    def states_of_splits(self):
        """Runs the online softmax in all splits at once. The splits are the third dim of the state."""
        places = self.own_places(SPLIT)
        scores = self.entries_at(places, self.scores, -np.inf)
        kept = None if self.kept is None else self.entries_at(places, self.kept, False)
        maximum, total, out = self.empty_state(places.shape[:3])
        for start in range(0, places.shape[-1], BLOCK):
            block = np.s_[..., start : start + BLOCK]
            old_max, maximum = maximum, np.fmax(maximum, np.fmax.reduce(scores[block], -1))
            shift = zero_for_minus_infinity(maximum)
            rescale, weights = exp(old_max - shift), exp(scores[block] - shift[..., None])
            total = total * rescale + block_sum(weights)
            if kept is not None:
                weights = np.where(kept[block], weights, 0)
            out = weighted_sum(weights, self.rows_at(places[block], self.value), out * rescale[..., None])
        return maximum, total, out

    def merged_state(self):
        splits, state = self.states_of_splits(), self.empty_state(self.first.shape)
        for split in range(splits[0].shape[2]):
            state = merge(state, [part[:, :, split] for part in splits])
        if self.sinks is not None:
            _, zeros, no_values = self.empty_state(self.first.shape)
            state = merge(state, (zeros + self.sinks[:, None], zeros + 1, no_values))
        return state

    def pieces_of_queries(self, head, has_gradient):
        """Yields the slices of a head's queries whose terms are accumulated together, in order."""
        first, end = self.first[head], self.end[head]
        sees_a_key = end > first
        earlier_end = np.maximum.accumulate(np.concatenate([[0], end]))[:-1]
        run_starts = np.flatnonzero(sees_a_key & (first >= earlier_end))
        for run_start, run_end in itertools.pairwise([*run_starts, len(first)]):
            counted = run_start + np.flatnonzero((sees_a_key & has_gradient)[run_start:run_end])
            for start in range(counted.min(initial=run_end), run_end, PIECE):
                yield slice(start, min(start + PIECE, run_end))

    def sum_over_queries(self, factors, rows, key_heads, has_gradient):
        """Returns the sum of `factors * rows` for each key, over the queries of all the heads that use it."""
        total = np.zeros((key_heads, factors.shape[2], rows.shape[2]), rows.dtype)
        for head in range(len(rows)):
            for piece in self.pieces_of_queries(head, has_gradient[head]):
                key_head = head * key_heads // len(rows)
                total[key_head] += chain(factors[head, piece].T, rows[head, piece])
        return total

    def sum_over_keys(self, factors):
        """Returns the sum of `factors * key` for each query."""
        places = self.own_places(PIECE)
        factors, pieces = self.entries_at(places, factors, 0), None
        for start in range(0, places.shape[-1], BLOCK):  # A block at a time only saves memory.
            block = np.s_[..., start : start + BLOCK]
            pieces = weighted_sum(factors[block], self.rows_at(places[block], self.key), pieces)
        return sum(np.moveaxis(pieces, 2, 0), np.zeros_like(self.query))

    def gradients(self, grad, lse_grad, dtype, key_heads):
        """Returns the gradients of the query, key and value, and each query's term of its sink's gradient."""
        products = grad * wide(to_torch(self.out, dtype))
        delta = fixed_order(products.reshape(lse_grad.size, grad.shape[2]), np.add, 0)
        delta = (delta.reshape(lse_grad.shape) + 0) - lse_grad
        weights = exp(self.scores - self.shift[..., None]) * self.inverse_sum[..., None]
        weight_grads = chain(grad, self.value.swapaxes(1, 2))
        if self.kept is not None:
            weight_grads = np.where(self.kept, weight_grads * self.dropout_factor, 0)
        score_grads = weights * (weight_grads - delta[..., None])
        if self.tanh is not None:
            score_grads = score_grads * (1 - self.tanh * self.tanh)
        score_grads = np.where(self.visible, score_grads, 0)
        weights = np.where(self.visible if self.kept is None else self.visible & self.kept, weights, 0)

        has_gradient = (grad != 0).any(-1) | (lse_grad != 0)
        of_query = self.sum_over_keys(score_grads) * self.scale
        of_key = self.sum_over_queries(score_grads, self.query, key_heads, has_gradient) * self.scale
        of_value = self.sum_over_queries(weights, grad, key_heads, has_gradient) * self.dropout_factor
        sink_terms = np.zeros_like(delta)
        if self.sinks is not None:
            sink_terms = -(exp(self.sinks[:, None] - self.shift) * self.inverse_sum * delta)
        return of_query + 0, of_key + 0, of_value + 0, sink_terms


def results_of(out, lse, dtype, return_lse):
    return (to_torch(out, dtype), to_torch(lse, torch.float32)) if return_lse else to_torch(out, dtype)


def widened_grads(grad, lse_grad, lse):
    return wide(grad), np.zeros_like(lse) if lse_grad is None else wide(lse_grad).astype(lse.dtype)


def gradient_of_sinks(terms, sinks):
    """Sums terms of the shape (batch, heads, queries). It returns a list, which is empty without sinks."""
    if sinks is None:
        return []
    batch, heads, queries = terms.shape
    by_head = fixed_order(terms.reshape(batch * heads, queries), np.add, 0).reshape(batch, heads)
    return [to_torch(fixed_order(by_head.T, np.add, 0), sinks.dtype)]


@np.errstate(all="ignore")
def padded(
    query,
    key,
    value,
    attn_mask=None,
    *,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    dropout_p=0.0,
    window_size=(-1, -1),
    softcap=None,
    sinks=None,
    return_lse=False,
):
    """Returns the results of `scaled_dot_product_attention`, and a function for its backward pass.

    Dropout draws its seeds from torch's generator, as the operator does. The gradients are only for inputs
    that have one batch shape, and as many heads of keys as of values.
    """
    inputs = [query, key, value]
    if enable_gqa:
        inputs = [tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in inputs]
    leading = np.broadcast_shapes(*(tensor.shape[:-2] for tensor in inputs))
    batch, heads = math.prod(leading[:-1]), math.prod(leading[-1:])
    queries, keys, wide_dtype = query.shape[-2], key.shape[-2], wide(query).dtype

    def by_sequence(array, *last_dims):
        if array is None:
            return [None] * batch
        return np.broadcast_to(array, leading + last_dims).reshape(batch, heads, *last_dims)

    visible = visible_keys((*leading, queries, keys), attn_mask, is_causal, window_size)
    added = wide(attn_mask) if attn_mask is not None and attn_mask.is_floating_point() else None
    kept = None
    if dropout_p:
        kept = kept_weights(torch.randint(2**63 - 1, leading, device=query.device), queries, keys, dropout_p)
    logits = None if sinks is None else wide(sinks).astype(wide_dtype)
    arrays = [by_sequence(wide(tensor), *tensor.shape[-2:]) for tensor in inputs]
    visible, added, kept = (by_sequence(array, queries, keys) for array in (visible, added, kept))
    sequences = [
        Sequence(
            *(array[s] for array in arrays), visible[s], scale, softcap, logits, added[s], kept[s], dropout_p
        )
        for s in range(batch)
    ]
    out = np.array([sequence.out for sequence in sequences], wide_dtype)
    lse = np.array([sequence.lse for sequence in sequences], wide_dtype).reshape(*leading, queries)

    @np.errstate(all="ignore")
    def backward(grad, lse_grad=None):
        grad, lse_grad = widened_grads(grad, lse_grad, lse)
        grad, lse_grad = by_sequence(grad, *grad.shape[-2:]), by_sequence(lse_grad, queries)
        key_heads = math.prod(key.shape[-3:-2])
        found = [sequences[s].gradients(grad[s], lse_grad[s], query.dtype, key_heads) for s in range(batch)]
        *of_inputs, sink_terms = (np.array(parts) for parts in zip(*found, strict=True))
        return [
            to_torch(array, query.dtype).reshape(tensor.shape)
            for array, tensor in zip(of_inputs, (query, key, value), strict=True)
        ] + gradient_of_sinks(sink_terms, sinks)

    return results_of(out.reshape(*leading, queries, value.shape[-1]), lse, query.dtype, return_lse), backward


def rows_of_keys(sequence, key, cu_seq_k, seqused_k, block_table):
    """Returns the rows that hold a sequence's keys. A pool's rows are counted through all its pages."""
    if block_table is None:
        start, end = cu_seq_k[sequence : sequence + 2].tolist()
        return np.arange(start, end if seqused_k is None else start + int(seqused_k[sequence]))
    page, place = np.divmod(np.arange(int(seqused_k[sequence])), key.shape[1])
    return to_numpy(block_table)[sequence, page].astype(np.int64) * key.shape[1] + place


@np.errstate(all="ignore")
def packed(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    *,
    scale=None,
    window_size=(-1, -1),
    enable_gqa=False,
    seqused_k=None,
    block_table=None,
    softcap=None,
    sinks=None,
    return_lse=False,
):
    """Returns the results of `varlen_attn`, and a function for its backward pass."""
    heads, key_heads = query.shape[-2], key.shape[-2]
    q, k, v = (wide(tensor.flatten(0, -3)).swapaxes(0, 1) for tensor in (query, key, value))
    logits = None if sinks is None else wide(sinks).astype(q.dtype)
    out, lse = np.zeros((*q.shape[:2], v.shape[2]), q.dtype), np.zeros(q.shape[:2], q.dtype)
    sequences = []
    # The queries before the first sequence and after the last are two more sequences, which have no keys.
    for s, (start, end) in enumerate(itertools.pairwise([0, *cu_seq_q.tolist(), len(query)]), -1):
        queries, keys = slice(start, end), np.arange(0)
        if 0 <= s < len(cu_seq_q) - 1:
            keys = rows_of_keys(s, key, cu_seq_k, seqused_k, block_table)
        visible = visible_keys((heads, end - start, len(keys)), None, False, window_size)
        own_keys, own_values = (array[:, keys].repeat(heads // key_heads, 0) for array in (k, v))
        sequence = Sequence(q[:, queries], own_keys, own_values, visible, scale, softcap, logits)
        out[:, queries], lse[:, queries] = sequence.out, sequence.lse
        sequences.append((sequence, queries, keys))

    @np.errstate(all="ignore")
    def backward(grad, lse_grad=None):
        grad, lse_grad = widened_grads(grad, lse_grad, lse)
        of_query, of_key, of_value, sink_terms = (np.zeros_like(array) for array in (q, k, v, lse))
        for sequence, queries, keys in sequences:
            found = sequence.gradients(
                grad[queries].swapaxes(0, 1), lse_grad[:, queries], query.dtype, key_heads
            )
            of_query[:, queries], of_key[:, keys], of_value[:, keys], sink_terms[:, queries] = found
        return [
            to_torch(array.swapaxes(0, 1), query.dtype) for array in (of_query, of_key, of_value)
        ] + gradient_of_sinks(sink_terms[None], sinks)

    return results_of(out.swapaxes(0, 1), lse, query.dtype, return_lse), backward


FORMULAS = {"scaled_dot_product_attention": padded, "varlen_attn": packed}
EXPECTED = {
    "scaled_dot_product_attention": lambda *args, **kwargs: padded(*args, **kwargs)[0],
    "varlen_attn": lambda *args, **kwargs: packed(*args, **kwargs)[0],
}
