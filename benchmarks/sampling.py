"""`sample` against the usual way to draw a token in torch, which is `softmax` and then `multinomial`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import torch_reduce_ops

from .compare import Times, on_backends, time_case, with_ratios

_VOCABULARIES = 32000, 50257, 151936, 262144  # Those of Llama 2, GPT-2, Qwen3 and Gemma 3.
_ROWS = 1, 16, 256


def _inputs(rows: int, vocabulary: int, device: torch.device) -> list[Tensor]:
    seeds = torch.arange(rows, device=device)
    return [torch.randn(rows, vocabulary, device=device), seeds, torch.zeros_like(seeds)]


def _multinomial(logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    return torch.multinomial(logits.softmax(-1), 1)


def sampling_times(backends: Sequence[str], device: torch.device) -> Times:
    contenders = on_backends(torch_reduce_ops.sample, backends) | {"torch": _multinomial}
    times: Times = {}
    for vocabulary, rows in itertools.product(_VOCABULARIES, _ROWS):
        times |= time_case(
            f"{rows} rows of {vocabulary}", partial(_inputs, rows, vocabulary, device), contenders
        )
    return with_ratios(times, backends, "sampling")
