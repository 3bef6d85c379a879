"""The clocks, and the floor that times are held against."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise

import torch

Call = Callable[[], object]

ROTATED_BYTES = 512 << 20
"""Inputs that are used in turn add up to this, some ten times an L2 cache."""

_FEWEST_CALLS, _MOST_CALLS = 8, 256
_FEWEST_REPLAYS, _MOST_SECONDS = 3, 0.25
_SLOW_MICROSECONDS = 50_000  # Some peers take a second. One call then says enough.
_SETTLED_BYTES_PER_SECOND = 40e9


def copies_to_rotate(input_bytes: int) -> int:
    return max(2, min(_MOST_CALLS, -(-ROTATED_BYTES // input_bytes)))


def release_memory() -> None:
    """A dead graph's memory is not given back during the next capture, so it is given back here."""
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    # Kernels that run just after a large release are a tenth slower.
    time.sleep((held - torch.cuda.memory_reserved()) / _SETTLED_BYTES_PER_SECOND)


def _microseconds_alone(call: Call) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e6


def gpu_microseconds(calls: Sequence[Call], replays: int = 15, between: Call = lambda: None) -> float:
    """The median over replays of a CUDA graph that makes the calls in turn."""
    calls = list(calls) * -(-_FEWEST_CALLS // len(calls))
    between()
    calls[0]()
    if (alone := _microseconds_alone(calls[0])) > _SLOW_MICROSECONDS:
        return alone
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        # All are kept: a result that was freed would be written to the same place, and stay in the L2 cache.
        results = [(between(), call()) for call in calls]
        graph.capture_end()
    # Some peers take a hundred times the floor, and would use up most of a run.
    began = time.perf_counter()
    graph.replay()
    torch.cuda.synchronize()
    replays = min(replays, max(_FEWEST_REPLAYS, int(_MOST_SECONDS / (time.perf_counter() - began))))
    # Replays are queued back to back, so that the host's time to launch one is hidden.
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in pairwise(marks)]
    return float(statistics.median(times)) * 1000 / len(results)


def microseconds_after_torch(calls: Sequence[Call]) -> float:
    """With a tiny kernel of torch before each call, less that kernel's time. So programs make small calls."""
    tiny = partial(torch.zeros(1, device="cuda").add_, 1)
    return gpu_microseconds(calls, between=tiny) - gpu_microseconds([tiny] * len(calls))


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def cpu_microseconds(calls: Sequence[Call], repeats: int = 15) -> float:
    times = []
    for call in list(calls) * repeats:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def host_microseconds(call: Call, count: int = 2000) -> float:
    """The mean time that the calling thread spends in a call; the least of three rounds."""
    rounds = []
    for _ in range(3):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        rounds.append(time.perf_counter() - start)
    return min(rounds) / count * 1e6


@cache
def floor_microseconds(moved_bytes: int, device: torch.device) -> float:
    """On a GPU, a kernel that only reads so many bytes. On the CPU, a flat `torch.sum` of them."""
    words = -(-moved_bytes // 16) * 4
    if device.type == "cpu":
        return cpu_microseconds([torch.rand(words).sum])
    from .naive_kernels import read_only

    buffers = torch.randint(2**30, (copies_to_rotate(moved_bytes), words), dtype=torch.int32, device=device)
    return min(
        gpu_microseconds([partial(read_only, buffer, block) for buffer in buffers])
        for block in (2048, 4096, 8192)
    )
