"""Scatters on the CPU, by csrc/cpu/scatter/."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cpu import cpu_kernel
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.lines import Lines

from .problem import LastWritesProblem, Scatter, ScatterProblem


@mirrors("cpu/scatter/params.h")
class ScatterParams(NamedTuple):
    scatter: Scatter


@mirrors("cpu/scatter/params.h")
class LastWritesParams(NamedTuple):
    index_element: torch.dtype
    lines: Lines
    places: int


def plan(problem: ScatterProblem | LastWritesProblem) -> Kernel:
    if isinstance(problem, LastWritesProblem):
        return cpu_kernel("hash table", "last_writes", LastWritesParams(*problem[1:]))
    return cpu_kernel("hash table", "scatter", ScatterParams(problem.scatter))
