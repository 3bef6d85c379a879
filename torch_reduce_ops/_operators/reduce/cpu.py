"""Reductions on the CPU. The kernels are in csrc/cpu/reduce/, and this packs their parameters.

A *row* is the elements that are reduced to one result, and a *chunk* is 8192 consecutive elements of a row.
The "reduce" kernel reduces whole rows. The "fold" kernel is given the totals of each row's chunks, and
combines them from left to right, which is the last step of the order of summation (docs/order.md).
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from torch_reduce_ops._backends import ViewLaunchers
from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors, view_launchers
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.program import Program
from torch_reduce_ops._core.recipe import CHUNK, Combine, Finish, Lift, Recipe

from .problem import Geometry, ReduceProblem, View, ViewProblem


@mirrors("cpu/reduce/params.h")
class ReduceParams(NamedTuple):
    recipe: Recipe
    geometry: Geometry


@mirrors("cpu/reduce/params.h")
class ViewParams(NamedTuple):
    view: View
    recipe: Recipe


@mirrors("cpu/reduce/params.h")
class FoldParams(NamedTuple):
    recipe: Recipe
    rows: int
    chunks: int
    length: int  # The elements in a row, by which a mean divides.


def plan(problem: ReduceProblem) -> Program:
    geometry = problem.geometry
    if problem.folds_only:
        params = FoldParams(problem.recipe, geometry.rows, ceil_div(geometry.length, CHUNK), geometry.length)
        return Program.of_one_step("fold", cpu_launch("fold", params), "input", "out")
    launch = cpu_launch("reduce", ReduceParams(problem.recipe, geometry))
    return Program.of_one_step("tree", launch, "input", "out")


def launchers(problem: ViewProblem) -> ViewLaunchers:
    """Returns the general kernel with which the C++ runtime takes a shape that has not been planned."""
    return view_launchers("cpu", ViewParams(problem.view, problem.recipe))


def fold(chunks: Tensor, combine: Combine) -> Tensor:
    """Adds or multiplies a float32 or float64 CPU tensor along dim 0, strictly from left to right."""
    totals = chunks.new_empty(chunks.shape[1:])
    recipe = Recipe(chunks.dtype, chunks.dtype, Lift.SAME, combine, Finish.NONE)
    launch = cpu_launch("fold", FoldParams(recipe, totals.numel(), len(chunks), length=0))
    launch(chunks.movedim(0, -1).contiguous(), totals)
    return totals
