"""`add` on the CPU. The kernel is in csrc/cpu/add/, and this packs its parameters."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.program import Program

from .problem import AddGeometry, AddProblem


@mirrors("cpu/add/params.h")
class AddParams(NamedTuple):
    element: torch.dtype
    geometry: AddGeometry


def plan(problem: AddProblem) -> Program:
    launch = cpu_launch("add", AddParams(problem.dtype, problem.geometry))
    return Program.of_one_step("strided", launch, "left", "right", "out")
