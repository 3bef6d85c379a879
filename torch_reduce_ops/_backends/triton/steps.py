"""LEGACY"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import Kernel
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

    return Kernel(name, run)
