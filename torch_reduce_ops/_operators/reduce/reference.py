"""Reductions on the `reference` backend, whose plain torch operators define every result."""

from __future__ import annotations

from torch import Tensor

from torch_reduce_ops._backends.reference import finished, fold_chunks, reduce_rows, view_as
from torch_reduce_ops._core.program import Program

from .problem import ReduceProblem


def plan(problem: ReduceProblem) -> Program:
    geometry, recipe = problem.geometry, problem.recipe
    kept_sizes = geometry.outer, geometry.inner
    out_strides = geometry.out_outer_stride, geometry.out_inner_stride

    def fold(chunks: Tensor, out: Tensor) -> None:
        totals = finished(fold_chunks(chunks.view(*kept_sizes, -1), recipe), recipe, geometry.length)
        view_as(out, recipe.result, kept_sizes, out_strides).copy_(totals)

    def reduce(input: Tensor, out: Tensor) -> None:
        sizes = *kept_sizes, geometry.runs, geometry.run_length
        strides = geometry.outer_stride, geometry.inner_stride, geometry.run_stride, geometry.reduce_stride
        totals = reduce_rows(view_as(input, recipe.element, sizes, strides).flatten(2), recipe)
        view_as(out, recipe.result, kept_sizes, out_strides).copy_(totals)

    if problem.folds_only:
        return Program.of_one_step("fold", fold, "input", "out")
    return Program.of_one_step("tree", reduce, "input", "out")
