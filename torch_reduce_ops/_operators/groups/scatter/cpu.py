"""Plans scatters on the CPU. The kernels are in csrc/cpu/scatter/, where scatter.cpp explains each method."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.program import Program

from .problem import LastWritesProblem, Scatter, ScatterProblem

# With at least so many entries for each destination, a sort is not worth its time.
_OPEN_TREE_ENTRIES = 64
# With at most so many destinations for each entry, it is quicker to visit them all than to look them up.
_DENSE_DESTINATIONS_PER_ENTRY = 2


class Method(IntEnum):
    SHARED_SORT = 0
    OPEN_TREES = 1
    COUNTING_SORT = 2
    RADIX_SORT = 3


@mirrors("cpu/scatter/params.h")
class ScatterParams(NamedTuple):
    scatter: Scatter
    method: Method


@mirrors("cpu/scatter/params.h")
class LastWritesParams(NamedTuple):
    index_element: torch.dtype
    lines: Lines
    destinations: int


def _choose_method(scatter: Scatter) -> Method:
    entries = scatter.entries.size
    if scatter.outer_slices.size * scatter.inner_slices.size > 1:
        return Method.SHARED_SORT
    if entries >= _OPEN_TREE_ENTRIES * scatter.destinations:
        return Method.OPEN_TREES
    # The counting sort counts in 32 bits.
    if scatter.destinations <= _DENSE_DESTINATIONS_PER_ENTRY * entries and entries < 2**32:
        return Method.COUNTING_SORT
    return Method.RADIX_SORT


def plan(problem: ScatterProblem | LastWritesProblem) -> Program:
    if isinstance(problem, LastWritesProblem):
        params = LastWritesParams(problem.index_element, problem.lines, problem.destinations)
        return Program.of_one_step("hash table", cpu_launch("last_writes", params), "index", "out")
    method = _choose_method(problem.scatter)
    launch = cpu_launch("scatter", ScatterParams(problem.scatter, method))
    return Program.of_one_step(method.name.lower().replace("_", " "), launch, "target", "index", "values")
