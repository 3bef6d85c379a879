"""Times the cases of the attention suites, and summarizes their ratios to the peers."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_reduce_ops

from .cliff_calls import Pass
from .compare import Function, Times
from .timing import ROTATED_BYTES, copies_to_rotate, cpu_microseconds, gpu_microseconds, release_memory

_REPLAYS = 5


class Target(NamedTuple):
    """A call may take `ratio` times as long as the fastest peer, or `spare_microseconds` longer."""

    ratio: float
    spare_microseconds: float


class AttentionCase(NamedTuple):
    """One set of inputs, and the contenders that are timed on it.

    `make` returns the arguments of every contender, of which the first three are the query, key and value.
    `ours` has a function for each way to make the call, under the words that it adds to the case's name. The
    table gets a row for each of those ways and each pass, and the rows share the times of the peers.
    """

    name: str
    make: Callable[[], Sequence[Tensor]]
    ours: Mapping[str, Function]
    peers: Mapping[str, Function]
    passes: Sequence[Pass] = (Pass.FORWARD,)
    target: Target | None = None


def random_operand(device: torch.device, *shape: int) -> Tensor:
    """Returns random values in the dtype that models use on the device."""
    return torch.randn(shape, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32, device=device)


def _with_backward(function: Function, *arguments: Tensor) -> Any:
    """Calls the function and then its backward. The query stands in for the gradient of the result."""
    # A leaf that is kept may stay tied to the stream of an earlier call, which would break a capture.
    leaves = [tensor.detach().requires_grad_() for tensor in arguments[:3]]
    return torch.autograd.grad(function(*leaves, *arguments[3:]), leaves, arguments[0])


def _rotated_inputs(case: AttentionCase) -> list[Sequence[Tensor]]:
    """Returns enough sets of inputs that each has left the cache when its turn comes again."""
    first = case.make()
    size = sum(tensor.nbytes for tensor in first) * (1 if first[0].is_cuda else 8)
    count = 1 if size >= ROTATED_BYTES else copies_to_rotate(size)
    return [first, *(case.make() for _ in range(count - 1))]


def _time_passes(
    function: Function, inputs: Sequence[Sequence[Tensor]], passes: Iterable[Pass], label: str, is_peer: bool
) -> dict[Pass, float]:
    """Returns the time of each pass. A peer that refuses a pass gets a line, and no time for it."""
    on_gpu = inputs[0][0].is_cuda
    clock = partial(gpu_microseconds, replays=_REPLAYS) if on_gpu else partial(cpu_microseconds, repeats=3)
    passes, times = set(passes), {}
    release_memory()
    try:
        if passes - {Pass.BOTH}:
            times[Pass.FORWARD] = clock([partial(function, *arguments) for arguments in inputs])
        if passes - {Pass.FORWARD}:
            times[Pass.BOTH] = clock([partial(_with_backward, function, *arguments) for arguments in inputs])
        if Pass.BACKWARD in passes:
            times[Pass.BACKWARD] = times[Pass.BOTH] - times[Pass.FORWARD]
    except RuntimeError as error:
        if not is_peer:
            raise
        print(f"  {label} is left out: {error!r:.150}", file=sys.stderr, flush=True)
    return times


def _ratios(ours: Mapping[str, float], peers: Mapping[str, float], target: Target | None) -> dict[str, float]:
    """Returns the ratio of each backend's time to each peer's, to the fastest peer's and to the target."""
    others = dict(peers)
    if len(peers) > 1:
        others["fastest"] = min(peers.values())
    if peers and target:
        fastest = min(peers.values())
        others["target"] = max(fastest * target.ratio, fastest + target.spare_microseconds)
    return {f"{backend} / {name}": ours[backend] / time for backend in ours for name, time in others.items()}


def _time_case(case: AttentionCase, backends: Sequence[str], wanted: str) -> Times:
    """Returns the rows that the regular expression finds, by the words that each adds to the case's name."""
    rows = [
        (way, which)
        for way in case.ours
        for which in case.passes
        if re.search(wanted, f"{case.name}{way}{which.value}")
    ]
    if not rows:
        return {}
    inputs, passes = _rotated_inputs(case), [which for _, which in rows]
    peer_times = {
        name: _time_passes(function, inputs, passes, f"{name} on {case.name}", is_peer=True)
        for name, function in case.peers.items()
    }
    our_times = {}
    for way in dict(rows):
        for backend in backends:
            with torch_reduce_ops.use_backend(backend):
                our_times[way, backend] = _time_passes(case.ours[way], inputs, passes, backend, is_peer=False)
    times: Times = {}
    for way, which in rows:
        ours = {backend: our_times[way, backend][which] for backend in backends}
        peers = {name: found[which] for name, found in peer_times.items() if which in found}
        times[f"{way}{which.value}"] = ours | peers | _ratios(ours, peers, case.target)
    return times


def _summary(rows: Sequence[Mapping[str, float]], suffix: str) -> Times:
    """Returns the geometric mean and the worst of each ratio in the rows."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        for label, ratio in row.items():
            if " / " in label and ratio > 0:  # Noise can make a difference of two times negative.
                ratios.setdefault(label, []).append(ratio)
    return {
        f"geometric mean{suffix}": {label: geometric_mean(found) for label, found in ratios.items()},
        f"worst{suffix}": {label: max(found) for label, found in ratios.items()},
    }


def time_cases(cases: Iterable[AttentionCase], backends: Sequence[str], wanted: str) -> Times:
    """Times the rows whose names the regular expression finds, and adds a summary of each way and pass."""
    times: Times = {}
    rows_by_suffix: dict[str, list[dict[str, float]]] = {}
    for case in cases:
        for suffix, row in _time_case(case, backends, wanted).items():
            times[f"{case.name}{suffix}"] = row
            rows_by_suffix.setdefault(suffix, []).append(row)
            cells = ", ".join(f"{label} {value:.2f}" for label, value in row.items())
            print(f"  {case.name}{suffix}: {cells}", file=sys.stderr, flush=True)
    for suffix, rows in rows_by_suffix.items():
        times |= _summary(rows, suffix)
    return times
