"""Attention and its gradients, as docs/products.md writes them: one head at a time, with no tiles."""

import math

import numpy as np
import torch

from .common import fixed_order, to_numpy, to_torch
from .products import chain, wide
from .rows import exp

BLOCK = 64


def block_sum(terms):
    padded = np.zeros((len(terms), BLOCK), terms.dtype)
    padded[:, : terms.shape[1]] = terms
    level = padded[:, 0::2] + padded[:, 1::2]
    for half in (16, 8, 4, 2, 1):
        level = level[:, :half] + level[:, half:]
    return level


def online(scores, start, rows, factors=None):
    kind = scores.dtype.type
    top, total = np.full((len(scores), 1), -np.inf, kind), np.zeros((len(scores), 1), kind)
    sums, shift = np.zeros((len(scores), rows.shape[1]), kind), total
    for at in range(start, scores.shape[1], BLOCK):
        block = slice(at, at + BLOCK)
        before, top = top, np.fmax(top, np.fmax.reduce(scores[:, block], 1, keepdims=True))
        shift = np.where(top == -np.inf, kind(0), top)
        fading, weights = exp(before - shift), exp(scores[:, block] - shift)
        total = total * fading + block_sum(weights)
        sums = chain(weights if factors is None else weights * factors[:, block], rows[block], sums * fading)
    share = np.where(total == 0, kind(0), 1 / total)
    return sums * share, shift, share


class Heads:
    """The operands, with all the leading dims of the result."""

    def __init__(self, query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False):
        if enable_gqa:
            key, value = (
                each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value)
            )
        self.leading = np.broadcast_shapes(*(each.shape[:-2] for each in (query, key, value)))
        self.query, self.key, self.value = (
            np.broadcast_to(wide(each), self.leading + each.shape[-2:]) for each in (query, key, value)
        )
        kind, shape = self.query.dtype.type, (*self.leading, query.shape[-2], key.shape[-2])
        self.scale = kind(1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale)
        self.scores, visible = chain(self.query, self.key.swapaxes(-1, -2)) * self.scale, np.ones(shape, bool)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            visible &= to_numpy(attn_mask)
        elif attn_mask is not None:
            visible &= ~(wide(attn_mask) <= torch.finfo(attn_mask.dtype).min)
            self.scores = self.scores + wide(attn_mask)
        self.visible = np.tril(visible) if is_causal else visible
        self.scores = np.where(self.visible, self.scores, kind(-np.inf))

    def start(self, head):
        return min(np.flatnonzero(self.visible[head].any(0)), default=0)


@np.errstate(all="ignore")
def attention(query, *args, **kwargs):
    heads = Heads(query, *args, **kwargs)
    out = np.zeros((*heads.query.shape[:-1], heads.value.shape[-1]), heads.query.dtype)
    for head in np.ndindex(heads.leading):
        out[head] = online(heads.scores[head], heads.start(head), heads.value[head])[0] + 0
    return to_torch(out, query.dtype)


@np.errstate(all="ignore")
def gradients(grad, query, key, value, *args, **kwargs):
    """For operands of four dims, with one batch size, and one number of heads for keys and values."""
    heads, out = (
        Heads(query, key, value, *args, **kwargs),
        wide(attention(query, key, value, *args, **kwargs)),
    )
    of_query, of_key, of_value = (np.zeros(each.shape, out.dtype) for each in (query, key, value))
    for head in np.ndindex(heads.leading):
        g, scores, shared = (
            wide(grad)[head],
            heads.scores[head],
            (head[0], head[1] * key.shape[1] // query.shape[1]),
        )
        factors = chain(g, heads.value[head].T) - fixed_order(g * out[head], np.add, 0)[:, None]
        of_query[head], shift, share = online(scores, heads.start(head), heads.key[head], factors)
        weights = exp(scores - shift) * share
        of_key[shared] = chain((weights * factors).T, heads.query[head], of_key[shared])
        of_value[shared] = chain(weights.T, g, of_value[shared])
    return [
        to_torch(each + 0, query.dtype) for each in (of_query * heads.scale, of_key * heads.scale, of_value)
    ]


EXPECTED = {"scaled_dot_product_attention": attention}
GRADIENTS = {"scaled_dot_product_attention": gradients}
