"""Reductions on the CPU, by csrc/cpu/reduce/."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from torch_reduce_ops._backends import Kernel, ViewLaunchers
from torch_reduce_ops._backends.cpu import cpu_kernel
from torch_reduce_ops._backends.native import library, mirrors, pack, view_launchers
from torch_reduce_ops._core.geometry import ceil_div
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
    length: int


def plan(problem: ReduceProblem) -> Kernel:
    g = problem.geometry
    if problem.folds_only:
        return cpu_kernel(
            "fold", "fold", FoldParams(problem.recipe, g.rows, ceil_div(g.length, CHUNK), g.length)
        )
    return cpu_kernel("tree", "reduce", ReduceParams(problem.recipe, g))


def launchers(problem: ViewProblem) -> ViewLaunchers:
    return view_launchers(library("cpu"), pack(ViewParams(problem.view, problem.recipe)))


def fold(chunks: Tensor, combine: Combine) -> Tensor:
    """Adds or multiplies along dim 0 from left to right, in float32 or float64."""
    totals, recipe = (
        chunks.new_empty(chunks.shape[1:]),
        Recipe(chunks.dtype, chunks.dtype, Lift.SAME, combine, Finish.NONE),
    )
    kernel = cpu_kernel("fold", "fold", FoldParams(recipe, totals.numel(), len(chunks), 0))
    kernel.run(chunks.movedim(0, -1).contiguous(), totals)
    return totals
