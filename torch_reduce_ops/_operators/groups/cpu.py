"""Plans reductions over groups on the CPU. The kernels are in csrc/cpu/groups/."""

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

# If groups have so many elements on average, an open tree for each takes less memory than a sort.
_SHORTEST_STREAMED_GROUP_ELEMENTS = 8


@mirrors("cpu/groups/params.h")
class GroupParams(NamedTuple):
    recipe: Recipe
    lines: Lines
    groups: int
    wide: bool


def plan(problem: GroupProblem) -> Program:
    recipe, lines, index = problem.recipe, problem.lines, problem.index
    params = GroupParams(recipe, lines, problem.groups, lines.wide)
    builder = ProgramBuilder(problem.device)

    # Single values need no sort if each group can keep a running state. Only `segments` has the 2-norm's
    # special case for a group of one element.
    has_few_trees = not recipe.ordered or problem.groups * _SHORTEST_STREAMED_GROUP_ELEMENTS <= lines.length
    if index is not None and has_few_trees and not lines.wide and recipe.lift is not Lift.SQUARE:
        plain_index = index
        if index.dtype != torch.int64 or not index.dense_in([0]):
            plain_index = builder.temporary(index.shape, torch.int64)
            builder.copy(plain_index, index)
        builder.add_step(cpu_launch("streams", params), "input", plain_index, "out")
        return builder.build("streams")

    offsets, order = offsets_and_order(builder, problem)
    builder.add_step(cpu_launch("segments", params), "input", offsets, order, "out")
    return builder.build("segments" if order is None else "segments, after a sort")
