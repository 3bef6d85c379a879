"""Host time: what a call costs the calling thread, on a tensor too small to matter."""

from __future__ import annotations

from collections.abc import Sequence

import torch

import torch_reduce_ops

from .timing import host_microseconds


def host_times(backends: Sequence[str], device: torch.device) -> dict[str, dict[str, float]]:
    """By call, then by backend."""
    x = torch.randn(4, 8, device=device)
    masks = torch.arange(32, device=device).view(4, 8)
    calls = {
        "torch.ops.redux.sum": lambda: torch.ops.redux.sum(x, [1]),
        "sum": lambda: torch_reduce_ops.sum(x, 1),
        "torch.ops.redux.bitwise_or_reduce": lambda: torch.ops.redux.bitwise_or_reduce(masks, [1]),
        "bitwise_or_reduce": lambda: torch_reduce_ops.bitwise_or_reduce(masks, 1),
        "add": lambda: torch_reduce_ops.add(x, x),
    }
    times = {
        "torch.sum": {"eager": host_microseconds(lambda: torch.sum(x, 1))},
        "torch.add": {"eager": host_microseconds(lambda: torch.add(x, x))},
    }
    with torch_reduce_ops.override_torch():
        times["torch.sum, overridden"] = {"eager": host_microseconds(lambda: torch.sum(x, 1))}
    times["torch.sum, after the override"] = {"eager": host_microseconds(lambda: torch.sum(x, 1))}
    wanting, out = x.clone().requires_grad_(), x.new_empty(4)
    calls["sum, with a gradient"] = lambda: torch_reduce_ops.sum(wanting, 1)
    calls["sum, with out"] = lambda: torch_reduce_ops.sum(x, 1, out=out)
    for backend in backends:
        with torch_reduce_ops.use_backend(backend):
            for name, call in calls.items():
                times.setdefault(name, {})[backend] = host_microseconds(call)
            with torch.inference_mode():
                times.setdefault("sum, inference mode", {})[backend] = host_microseconds(calls["sum"])
    return times
