"""Strings Triton launches together as a kernel, which the shortcut can repeat."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from .. import Kernel, Native
from .launch import Launch


class Scratch(NamedTuple):
    dtype: torch.dtype
    elements: int


class Step(NamedTuple):
    launch: Launch
    places: Sequence[int]  # Of its pointers, among the kernel's tensors and then the scratch; or -1.


def kernel_of_steps(
    name: str, device: torch.device, tensors: int, steps: Sequence[Step], scratch: Sequence[Scratch] = ()
) -> Kernel:
    """`tensors` counts the inputs and the results."""

    def run(*given: Any) -> None:
        parts = [given[-1].new_empty(size, dtype=dtype) if size else None for dtype, size in scratch]
        held: list[Any] = [*given, *parts, None]
        for launch, places in steps:
            launch(*[held[place] for place in places])

    if device.type != "cuda" or not steps[0].launch.architecture:
        return Kernel(name, run)
    sizes = (ceil_div(size * dtype.itemsize, VECTOR_BYTES) * VECTOR_BYTES for dtype, size in scratch)
    *offsets, scratch_bytes = itertools.accumulate(sizes, initial=0)
    pointers = [(place, 0) for place in range(tensors)] + [(tensors, offset) for offset in offsets]
    launches = tuple(
        (None, launch.packed(device.index, [(-1, 0) if at < 0 else pointers[at] for at in places]))
        for launch, places in steps
    )
    return Kernel(name, run, Native(launches, scratch_bytes))
