"""Plans `sample` on the CPU. The kernel is csrc/cpu/sampling/sample.cpp."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.program import Program

from .problem import SampleProblem


@mirrors("cpu/sampling/params.h")
class SampleParams(NamedTuple):
    """The fields of a SampleProblem, without its device."""

    element: torch.dtype
    rows: int
    width: int
    row_stride: int
    seed_stride: int
    position_stride: int
    temperature: float


def plan(problem: SampleProblem) -> Program:
    launch = cpu_launch("sample", SampleParams(*problem[1:]))
    return Program.of_one_step("gumbel", launch, "logits", "seeds", "positions", "out")
