"""What reductions in several stages share (pieces.py and subtrees.py).

A first stage reduces parts of each row to partials, which are totals that have not been finished or rounded.
Later stages reduce the partials. A last copy brings the results into `out`, if no kernel can write there.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torch_reduce_ops._core.dtypes import INTEGERS
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import Finish, Lift, Recipe
from torch_reduce_ops._runtime.planner import Planner

from .problem import ReduceProblem, reduce_geometry

SCRATCH_BYTES = 24 << 20
"""The most memory for an input's copies and partials. With the kernels' own scratch it stays under 32 MiB."""


def first_stage(recipe: Recipe) -> Recipe:
    """Returns the recipe that reduces elements to partials."""
    return recipe._replace(result=recipe.accumulator, finish=Finish.NONE) if recipe.ordered else recipe


def later_stage(recipe: Recipe) -> Recipe:
    """Returns the recipe that reduces partials to partials."""
    first = first_stage(recipe)
    return first._replace(element=first.result, lift=Lift.SAME if first.arithmetic else first.lift)


def reduce_last_dim(planner: Planner, recipe: Recipe, input: Operand, out: Operand) -> None:
    """Adds one stage, whose input has at most two other dims."""
    problem = ReduceProblem.of(recipe, input, [len(input.shape) - 1], out)
    assert problem is not None
    planner.solve(problem, input=input, out=out)


def finish_partials(planner: Planner, recipe: Recipe, length: int, partials: Operand, out: Operand) -> None:
    """Adds the last stage for rows of `length` elements, from `partials` [rows, any] to `out` [rows].

    Both are contiguous. For an ordered recipe, the partials must be the totals of the rows' chunks.
    """
    if not recipe.ordered:
        reduce_last_dim(planner, later_stage(recipe), partials, out)
        return
    geometry = reduce_geometry([(out.shape[0], length, 1)], [(length, 1)], any_order=False)
    assert geometry is not None
    problem = ReduceProblem(out.device, recipe, geometry, 0, out.misalignment, folds_only=True)
    planner.solve(problem, input=partials, out=out)


def written_dtype(recipe: Recipe, out: Operand) -> torch.dtype:
    """Returns the dtype of the results that a kernel writes: that of `out`, unless they need converting."""
    counts_for_a_float = recipe.result in INTEGERS and out.dtype.is_floating_point
    return recipe.result if counts_for_a_float or recipe.result.itemsize != out.dtype.itemsize else out.dtype


def takes_contiguous_results(recipe: Recipe, out: Operand) -> bool:
    return out.dense_in(range(len(out.shape))[::-1]) and written_dtype(recipe, out) == out.dtype


@contextmanager
def contiguous_results(planner: Planner, recipe: Recipe, out: Operand) -> Iterator[Operand]:
    """Yields where a kernel can write contiguous results: `out`, or a temporary that is then copied to it."""
    if takes_contiguous_results(recipe, out):
        yield out
    else:
        results = planner.temporary(out.shape, written_dtype(recipe, out))
        yield results
        planner.copy(out, results)
