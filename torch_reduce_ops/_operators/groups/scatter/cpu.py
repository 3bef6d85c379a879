"""Plans scatters on the CPU, by choosing a method. The kernels are in csrc/cpu/scatter/.

A scatter combines values into a *target* along one dim. An *entry* is one element of the index, and its
*destination* is the position that it names along that dim. Along the other dims, *lines* each have their own
entries, and *slices* share the same ones. `__init__.py` has examples.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.program import Program

from .problem import LastWritesProblem, Scatter, ScatterProblem

# With at least this many entries per destination, a sort is not worth its time.
_OPEN_TREE_ENTRIES = 64
# With at most this many destinations per entry, a counter for every destination is quicker than a radix sort.
_DENSE_DESTINATIONS_PER_ENTRY = 2


class Method(IntEnum):
    """How the kernel brings each destination's values together. All methods give the same bits."""

    SHARED_SORT = 0  # Sorts a line's entries once for all of its slices.
    OPEN_TREES = 1  # Does not sort. Each destination keeps the finished parts of its summation tree.
    COUNTING_SORT = 2  # Sorts a line with one counter per destination.
    RADIX_SORT = 3  # Sorts a line digit by digit.


@mirrors("cpu/scatter/params.h")
class ScatterParams(NamedTuple):
    scatter: Scatter
    method: Method


@mirrors("cpu/scatter/params.h")
class LastWritesParams(NamedTuple):
    """The parameters of the kernel that finds, for each entry, the last entry with the same destination."""

    index_element: torch.dtype
    lines: Lines  # The index as (outer, length, inner). A line's entries lie along the middle dim.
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
