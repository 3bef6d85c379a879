"""`add` on the CPU, by csrc/cpu/add/."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cpu import cpu_kernel
from torch_reduce_ops._backends.native import mirrors

from .problem import AddGeometry, AddProblem


@mirrors("cpu/add/params.h")
class AddParams(NamedTuple):
    element: torch.dtype
    geometry: AddGeometry


def plan(problem: AddProblem) -> Kernel:
    return cpu_kernel("strided", "add", AddParams(problem.dtype, problem.geometry))
