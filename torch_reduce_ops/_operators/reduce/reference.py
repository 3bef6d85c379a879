"""Reductions on the `reference` backend, whose plain torch operators define every result."""

from __future__ import annotations

from torch import Tensor

from torch_reduce_ops._backends.reference import fold_chunks, reduce_rows, view_as
from torch_reduce_ops._core.program import Program

from .problem import ReduceProblem


def plan(problem: ReduceProblem) -> Program:
    """Returns a program of one Python step, over the buffers "input" and "out".

    The input is viewed with the problem's strides, and reduced along its last dim. With `folds_only`, it
    instead holds the totals of each row's chunks of 8192 elements, which are combined from left to right.
    """
    geometry, recipe = problem.geometry, problem.recipe
    sizes = geometry.outer, geometry.inner, geometry.runs, geometry.run_length
    strides = geometry.outer_stride, geometry.inner_stride, geometry.run_stride, geometry.reduce_stride
    kept_sizes, out_strides = sizes[:2], (geometry.out_outer_stride, geometry.out_inner_stride)

    def reduce(input: Tensor, out: Tensor) -> None:
        if problem.folds_only:
            totals = fold_chunks(input.view(*kept_sizes, -1), recipe, geometry.length)
        else:
            totals = reduce_rows(view_as(input, recipe.element, sizes, strides).flatten(2), recipe)
        view_as(out, recipe.result, kept_sizes, out_strides).copy_(totals)

    return Program.of_one_step("fold" if problem.folds_only else "tree", reduce, "input", "out")
