"""Reductions over groups on the CPU, by csrc/cpu/groups/."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cpu import cpu_kernel
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.recipe import Lift, Recipe

from .problem import GroupProblem, with_offsets

_SHORTEST_STREAMED_GROUP = 8  # On average. An open tree for each group then takes less memory than a sort.


@mirrors("cpu/groups/params.h")
class GroupParams(NamedTuple):
    recipe: Recipe
    lines: Lines
    groups: int
    wide: bool


def plan(problem: GroupProblem) -> Kernel:
    recipe, lines = problem.recipe, problem.lines
    few_trees = not recipe.ordered or problem.groups * _SHORTEST_STREAMED_GROUP <= lines.length
    streams = problem.by_index and not lines.wide and few_trees and recipe.lift is not Lift.SQUARE
    name = "streams" if streams else "segments"
    launch = cpu_kernel(name, name, GroupParams(recipe, lines, problem.groups, lines.wide)).run
    sorted_launch = with_offsets(problem, launch)

    def run(input: Tensor, given: Tensor, out: Tensor) -> None:
        if out.numel() and streams:
            launch(input, given.long().contiguous(), out)
        elif out.numel():
            sorted_launch(input, given, out)

    return Kernel(name + ", after a sort" * (problem.by_index and not streams), run)
