"""One decoding step of a Llama, plain and under `invariant`, replayed from a CUDA graph as servers do.

The model is four layers of the 8B size. It calls the same torch operators as the Llama of `transformers`,
whose own caches either grow by a copy in each step or need a mask. Either would hide the cost of attention.
Here each layer's keys and values are allocated beforehand as `(batch, key heads, length, head size)`. A step
writes its token's key and value into the last place, and attends to the whole cache with no mask.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention_timing import random_operand
from .compare import Times, with_ratios
from .model import running_as
from .timing import cpu_microseconds, gpu_microseconds, release_memory

_LAYERS, _HEADS, _KEY_HEADS, _HEAD_SIZE, _FEED_FORWARD, _VOCABULARY = 4, 32, 8, 128, 14336, 32000
# These give the number of sequences, and the length of each.
_CASES = [(1, 1024), (1, 8192), (1, 32768), (4, 16384), (64, 2048)]


class _RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden: Tensor) -> Tensor:
        wide = hidden.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(hidden.dtype)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary position embedding."""
    lower, upper = heads.chunk(2, -1)
    return heads * cos + torch.cat((-upper, lower), -1) * sin


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        linear, key_width = partial(nn.Linear, bias=False), _KEY_HEADS * _HEAD_SIZE
        self.attention_norm, self.feed_forward_norm = _RMSNorm(width), _RMSNorm(width)
        self.query, self.output = linear(width, width), linear(width, width)
        self.key, self.value = linear(width, key_width), linear(width, key_width)
        self.gate, self.up = linear(width, _FEED_FORWARD), linear(width, _FEED_FORWARD)
        self.down = linear(_FEED_FORWARD, width)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        query, key, value = (
            project(normed).unflatten(-1, (-1, _HEAD_SIZE)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        keys, values = cache
        keys[:, :, -1:] = _rotate(key, cos, sin)
        values[:, :, -1:] = value
        attended = F.scaled_dot_product_attention(_rotate(query, cos, sin), keys, values, enable_gqa=True)
        hidden = hidden + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.feed_forward_norm(hidden)
        result: Tensor = hidden + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return result


class _Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = _HEADS * _HEAD_SIZE
        self.embedding = nn.Embedding(_VOCABULARY, width)
        self.layers = nn.ModuleList(_Layer(width) for _ in range(_LAYERS))
        self.norm, self.head = _RMSNorm(width), nn.Linear(width, _VOCABULARY, bias=False)

    @torch.no_grad()
    def forward(self, tokens: Tensor, angles: Tensor, caches: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        cos, sin = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)
        for layer, cache in zip(self.layers, caches, strict=True):
            hidden = layer(hidden, cos, sin, cache)
        logits: Tensor = self.head(self.norm(hidden))
        return logits


def llama_decoding_times(backends: Sequence[str], device: torch.device, wanted: str) -> Times:
    """Times the cases whose names the regular expression finds. The CPU runs each step without a graph."""
    on_gpu = device.type == "cuda"
    with device:
        model = _Llama().to(torch.bfloat16 if on_gpu else torch.float32)
    times: Times = {}
    for batch, length in _CASES:
        if not re.search(wanted, case := f"decode {batch}x{length}"):
            continue
        tokens = torch.randint(_VOCABULARY, (batch, 1), device=device)
        angles = torch.rand(batch, 1, 1, _HEAD_SIZE, device=device)
        caches = random_operand(device, _LAYERS, 2, batch, _KEY_HEADS, length, _HEAD_SIZE)
        steps, times[case] = [partial(model, tokens, angles, caches)], {}
        for name in (*backends, "torch"):
            release_memory()
            with running_as(name):
                times[case][name] = gpu_microseconds(steps) if on_gpu else cpu_microseconds(steps)
        print(f"  {case}: {times[case]}", file=sys.stderr, flush=True)
    return with_ratios(times, backends, "llama")
