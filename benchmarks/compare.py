"""What the studies that hold an operator against torch's share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch

import torch_reduce_ops

from .timing import copies_to_rotate, cpu_microseconds, gpu_microseconds, release_memory

Function = Callable[..., Any]
Times = dict[str, dict[str, float]]
"""By case, then by contender."""


def on_backends(function: Function, backends: Sequence[str]) -> dict[str, Function]:
    return {name: torch_reduce_ops.use_backend(name)(function) for name in backends}


def time_case(case: str, make: Callable[[], Sequence[Any]], contenders: Mapping[str, Function]) -> Times:
    """Each call takes its arguments from another `make()`, so that none is in the cache."""
    print(f"  {case}", file=sys.stderr, flush=True)
    tensors = [each for each in make() if isinstance(each, torch.Tensor)]
    size, on_gpu = sum(each.nbytes for each in tensors), tensors[0].is_cuda
    inputs = [make() for _ in range(copies_to_rotate(size if on_gpu else 8 * size))]
    clock = gpu_microseconds if on_gpu else partial(cpu_microseconds, repeats=3)
    times = {}
    for name, function in contenders.items():
        release_memory()
        times[name] = clock([partial(function, *each) for each in inputs])
    return {case: times}


def with_ratios(times: Times, backends: Sequence[str], title: str) -> Times:
    """Adds each backend's ratio to each peer, and rows with their geometric means and worst."""
    ratios: dict[str, list[float]] = {}
    for row in times.values():
        for ours, peer in [(ours, peer) for ours in backends for peer in row if peer not in backends]:
            row[f"{ours} / {peer}"] = ratio = row[ours] / row[peer]
            if ratio > 0:  # Noise can make a difference of two times negative.
                ratios.setdefault(f"{ours} / {peer}", []).append(ratio)
    summaries: dict[str, Function] = {"geometric mean": geometric_mean, "worst": max}
    return times | {
        f"{title}: {name}": {label: summarize(each) for label, each in ratios.items()}
        for name, summarize in summaries.items()
    }
