"""The definition of every reduction."""

from __future__ import annotations

from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.reference import finished, fold_chunks, reduce_rows, view_as

from .problem import ReduceProblem


def plan(problem: ReduceProblem) -> Kernel:
    g, recipe = problem.geometry, problem.recipe
    sizes = g.outer, g.inner, g.runs, g.run_length
    strides = g.outer_stride, g.inner_stride, g.run_stride, g.reduce_stride

    def fold(chunks: Tensor, out: Tensor) -> None:
        totals = finished(fold_chunks(chunks.view(g.rows, -1), recipe), recipe, g.length)
        view_as(out, recipe.result, [g.rows], [1]).copy_(totals)

    def run(input: Tensor, out: Tensor) -> None:
        totals = reduce_rows(view_as(input, recipe.element, sizes, strides).flatten(2), recipe)
        view_as(out, recipe.result, sizes[:2], (g.out_outer_stride, g.out_inner_stride)).copy_(totals)

    return Kernel("fold", fold) if problem.folds_only else Kernel("tree", run)
