"""Checks, then times, every contender on one case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from . import contenders
from .cases import Case
from .timing import (
    copies_to_rotate,
    cpu_microseconds,
    floor_microseconds,
    gpu_microseconds,
    microseconds_after_torch,
)

SMALL_MICROSECONDS = 20


@dataclass
class Measurement:
    case: str
    moved_bytes: int
    selected: str
    floor: float
    microseconds: dict[str, float]
    after_torch: dict[str, float]  # Only for small calls on a GPU.


def same_bits(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in (actual, expected)))


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """A peer adds in an order of its own."""
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    scale = expected.float().nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual.float(), expected.float(), rtol=0.02, atol=0.02 * scale, equal_nan=True)


def measure(case: Case, backends: Sequence[str], peers: Sequence[str], device: torch.device) -> Measurement:
    on_gpu = device.type == "cuda"
    inputs = [case.inputs(device) for _ in range(copies_to_rotate(case.input_bytes) if on_gpu else 1)]
    expected = contenders.ours(case, "reference")(*inputs[0])
    moved_bytes = case.input_bytes + expected.nbytes
    floor, times, after_torch = floor_microseconds(moved_bytes, device), {}, {}
    for name in (*backends, *peers):
        function = contenders.ours(case, name) if name in backends else contenders.peer(case, name, device)
        if function is None:
            continue
        if not (same_bits if name in backends else _close)(function(*inputs[0]), expected):
            raise RuntimeError(f"{name} gave a wrong result on {case.name}")
        calls = [partial(function, *each) for each in inputs]
        times[name] = (gpu_microseconds if on_gpu else cpu_microseconds)(calls)
        if on_gpu and floor < SMALL_MICROSECONDS:
            after_torch[name] = microseconds_after_torch(calls)
    return Measurement(
        case.name, moved_bytes, contenders.selected(case, inputs[0]), floor, times, after_torch
    )
