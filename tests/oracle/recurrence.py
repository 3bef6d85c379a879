"""Linear attention, as docs/linear-attention.md writes it."""

import itertools

import numpy as np
import torch

from .common import to_numpy, to_torch
from .products import fma
from .rows import exp


def times_state(vector, state):
    chains = []
    for first in range(8):
        chains.append(np.zeros_like(state[:, :, 0]))
        for row in range(first, state.shape[2], 8):
            chains[-1] = fma(vector[:, :, row, None], state[:, :, row], chains[-1])
    a, b, c, d, e, f, g, h = chains
    return ((a + b) + (c + d)) + ((e + f) + (g + h))


@np.errstate(all="ignore")
def gated_delta_rule(query, key, value, g, beta=None, scale=None, initial_state=None, cu_seqlens=None):
    batch, tokens, heads, columns = value.shape
    q, k, v, log = (to_numpy(tensor).astype(np.float32) for tensor in (query, key, value, g))
    q, k = (array.repeat(heads // key.shape[2], 2) for array in (q, k))
    decays = np.where(log > 0, 1 / exp(-np.abs(log)), exp(-np.abs(log)))
    decays = decays[..., None] if g.dim() == 4 else decays[..., None, None]
    scale = np.float32(key.shape[3] ** -0.5 if scale is None else scale)
    bounds = [0, tokens] if cu_seqlens is None else cu_seqlens.tolist()
    shape = batch if cu_seqlens is None else len(bounds) - 1, heads, key.shape[3], columns
    states = np.zeros(shape, np.float32) if initial_state is None else to_numpy(initial_state).copy()
    out = np.zeros_like(v)
    for number, (start, end) in enumerate(itertools.pairwise(bounds)):
        state = states if cu_seqlens is None else states[number : number + 1]
        for t in range(start, end):
            state *= decays[:, t]
            update = v[:, t]
            if beta is not None:
                update = (update - times_state(k[:, t], state)) * to_numpy(beta[:, t, :, None]).astype(
                    np.float32
                )
            state[:] = fma(k[:, t, :, :, None], update[:, :, None], state)
            out[:, t] = times_state(q[:, t], state) * scale
    return to_torch(out, value.dtype), torch.from_numpy(np.ascontiguousarray(states))


EXPECTED = {"gated_delta_rule": gated_delta_rule}
