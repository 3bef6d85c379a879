"""Everyday calls of torch, plain and under `invariant`. None may fall off a cliff in time or in memory."""

from __future__ import annotations

import itertools
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import torch_reduce_ops

from .cliff_calls import CALLS, Call, Inputs, Pass
from .compare import Times
from .timing import host_microseconds

MOST_TIME, SPARE_MICROSECONDS, MOST_MEMORY = 3, 20, 2
"""The targets: a multiple of plain torch's time plus an allowance, and a multiple of its peak memory."""

_TURNS, _ROUNDS, _SECONDS_A_ROUND, _MOST_CALLS_A_ROUND = 3, 3, 0.01, 200


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    parameters = [each for value in values if isinstance(value, nn.Module) for each in value.parameters()]
    return parameters + [each for each in values if isinstance(each, Tensor)]


def _runner(call: Call, which: Pass, arguments: Sequence[Any]) -> Callable[[], object]:
    forward = partial(call.function, *arguments)
    leaves = [each for each in _tensors(arguments) if each.is_floating_point()]
    for each in leaves:
        each.requires_grad_(which is not Pass.FORWARD)
    if which is Pass.FORWARD:
        return forward
    result = forward()
    grad = torch.randn_like(result)
    if which is Pass.BACKWARD:
        return partial(torch.autograd.grad, result, leaves, grad, retain_graph=True)
    return lambda: torch.autograd.grad(forward(), leaves[:1] if which is Pass.TO_INPUT else leaves, grad)


def _wall_microseconds(run: Callable[[], object], device: torch.device) -> float:
    """Calls are made back to back, as in a program, so this is the slower of the host and the device."""

    def seconds(count: int) -> float:
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        for _ in range(count):
            run()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - began) / count

    seconds(2)
    count = max(1, min(_MOST_CALLS_A_ROUND, int(_SECONDS_A_ROUND / seconds(1))))
    return statistics.median(seconds(count) for _ in range(_ROUNDS)) * 1e6


def _allocated_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most that one call holds at a time, of what torch's allocator hands out."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        run()
    events = recorded.profiler.kineto_results.events()
    changes = sorted((each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]")
    return int(max(itertools.accumulate((size for _, size in changes), initial=0)))


def _measure(call: Call, which: Pass, device: torch.device) -> dict[str, float]:
    arguments = call.make(Inputs(device))
    held = sum(each.nbytes for each in _tensors(arguments))

    def cost() -> tuple[float, int]:
        run = _runner(call, which, arguments)
        return _wall_microseconds(run, device), held + _allocated_bytes(run, device)

    under_invariant = torch_reduce_ops.invariant(strict=True)(cost)
    # They take turns, since a shared machine can stall for longer than one turn takes.
    turns = [(cost(), under_invariant()) for _ in range(_TURNS)]
    (plain, plain_peak), (ours, our_peak) = map(min, zip(*turns, strict=True))
    return {
        "torch": plain,
        "invariant": ours,
        "invariant / torch": ours / plain,
        "time / target": ours / (MOST_TIME * plain + SPARE_MICROSECONDS),
        "torch's peak, MiB": plain_peak / 2**20,
        "peak / torch's": our_peak / plain_peak,
    }


def _enter_and_leave() -> None:
    with torch_reduce_ops.invariant():
        pass


def cliff_times(wanted: str, device: torch.device) -> Times:
    """Of the cases that the regular expression finds. The last rows give the worst of each ratio."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler reports each start and stop.
    times: Times = {}
    for call, which in ((each, which) for each in CALLS for which in each.passes):
        if re.search(wanted, case := f"{call.name}{which.value}"):
            times[case] = row = _measure(call, which, device)
            print(f"  {case}:", *(f"{each:.2f}" for each in row.values()), file=sys.stderr, flush=True)
    for ratio, most in (("time / target", 1), ("peak / torch's", MOST_MEMORY)) if times else ():
        found = {case: row[ratio] for case, row in times.items() if "torch" in row}
        worst, over = max(found, key=found.__getitem__), sum(each > most for each in found.values())
        times[f"{over} of {len(found)} over the target; the worst is {worst}"] = {ratio: found[worst]}
    _enter_and_leave()
    return times | {"entering and leaving": {"invariant": host_microseconds(_enter_and_leave, count=50)}}
