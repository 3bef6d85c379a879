"""Plans reductions over groups on the CPU, by choosing one of two kernels in csrc/cpu/groups/.

    segments  reduces each group as a range between two offsets. An index must be sorted first.
    streams   reads an index once, without sorting it, and keeps a running state for every group.

A sum or a product of floats is `ordered`: its bits depend on the order, which is a fixed binary tree
(docs/order.md). Its running state is an *open tree*, the finished parts of that tree so far.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.program import Program, ProgramBuilder
from torch_reduce_ops._core.recipe import Lift, Recipe

from .problem import GroupProblem
from .sort import offsets_and_order

# If groups have at least this many elements on average, their open trees take less memory than a sort.
_SHORTEST_STREAMED_GROUP_ELEMENTS = 8


@mirrors("cpu/groups/params.h")
class GroupParams(NamedTuple):
    recipe: Recipe  # Which reduction to compute, and in which dtypes.
    lines: Lines  # The input as (outer, length, inner). The groups lie along the middle dim.
    groups: int
    wide: bool  # Whether the inner dim is contiguous, and long enough to be vectorized.


def plan(problem: GroupProblem) -> Program:
    recipe, lines, index = problem.recipe, problem.lines, problem.index
    params = GroupParams(recipe, lines, problem.groups, lines.wide)
    builder = ProgramBuilder(problem.device)

    # `streams` takes one value at a time, so it does not suit a wide input. It cannot take a 2-norm (SQUARE)
    # either, since only `segments` gives a group of one element its absolute value without squaring it.
    states_fit = not recipe.ordered or problem.groups * _SHORTEST_STREAMED_GROUP_ELEMENTS <= lines.length
    if index is not None and states_fit and not lines.wide and recipe.lift is not Lift.SQUARE:
        plain_index = index
        if index.dtype != torch.int64 or not index.dense_in([0]):
            plain_index = builder.temporary(index.shape, torch.int64)
            builder.copy(plain_index, index)
        builder.add_step(cpu_launch("streams", params), "input", plain_index, "out")
        return builder.build("streams")

    offsets, order = offsets_and_order(builder, problem)
    builder.add_step(cpu_launch("segments", params), "input", offsets, order, "out")
    return builder.build("segments" if order is None else "segments, after a sort")
