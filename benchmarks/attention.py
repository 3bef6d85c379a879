"""Attention against torch's flash kernel and, on a GPU, cuDNN's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_reduce_ops

from .compare import Function, Times, on_backends, time_case, with_ratios

# The batch, queries and keys. As many queries as keys are causal.
_ON_A_GPU = {
    "prefill": [(8, 1024, 1024), (2, 4096, 4096)],
    "decoding": [(1, 1, 4096), (8, 1, 4096), (64, 1, 1024)],
    "backward": [(8, 1024, 1024), (2, 4096, 4096)],
}
_ON_THE_CPU = {
    "prefill": [(1, rows, rows) for rows in (16, 64, 256, 1024)],
    "decoding": [(1, 1, 128), (1, 1, 1024), (8, 1, 1024), (1, 4, 1024)],
}


def _operands(batch: int, queries: int, keys: int, device: torch.device) -> list[Tensor]:
    heads, size, dtype = (32, 128, torch.bfloat16) if device.type == "cuda" else (12, 64, torch.float32)
    return [
        torch.randn(batch, heads, rows, size, dtype=dtype, device=device) for rows in (queries, keys, keys)
    ]


def _run(function: Function, backward: bool, *inputs: Tensor) -> Any:
    leaves = [each.detach().requires_grad_(backward) for each in inputs]
    result = function(*leaves, is_causal=inputs[0].shape == inputs[1].shape)
    return torch.autograd.grad(result, leaves, inputs[0]) if backward else result


def _torchs(kernel: SDPBackend, *args: Any, **kwargs: Any) -> Tensor:
    with sdpa_kernel(kernel):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def attention_times(backends: Sequence[str], device: torch.device) -> Times:
    peers: dict[str, Function] = {"flash": torch.nn.functional.scaled_dot_product_attention}
    if device.type == "cuda":
        kernels = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
        peers = {name: partial(_torchs, kernel) for name, kernel in kernels.items()}

    def timed(case: str, sizes: tuple[int, int, int], backward: bool) -> dict[str, float]:
        ours = on_backends(partial(_run, torch_reduce_ops.scaled_dot_product_attention, backward), backends)
        theirs = {name: partial(_run, function, backward) for name, function in peers.items()}
        return time_case(case, partial(_operands, *sizes, device), ours | theirs)[case]

    found: Times = {}
    for title, cases in (_ON_A_GPU if device.type == "cuda" else _ON_THE_CPU).items():
        times: Times = {}
        for sizes in cases:
            case = f"{title}, {'x'.join(map(str, sizes))}"
            times[case] = forward = timed(case, sizes, False)
            if title == "backward":
                times[case] = {name: both - forward[name] for name, both in timed(case, sizes, True).items()}
        found |= with_ratios(times, backends, title)
    return found
