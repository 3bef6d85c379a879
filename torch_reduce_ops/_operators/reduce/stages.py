"""What the ways of planning a reduction share (plan.py, pieces.py and subtrees.py).

A *row* is the elements that are reduced to one result. A reduction may take several *stages*. The first
reduces parts of each row to *partials*, which are totals that have not been divided, rooted or rounded, and
later stages reduce those. If no kernel can write the results into `out`, a last copy brings them there.

Each stage has a *recipe*: its dtypes, and how it *lifts* an element (by squaring it, for example), combines
two values and *finishes* the total. A recipe is *ordered* for a float sum or product, which must add each
*chunk* of 8192 elements as a binary tree, and then the chunks from left to right.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from torch_reduce_ops._core.dtypes import INTEGERS
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import Finish, Lift, Recipe
from torch_reduce_ops._runtime.planner import Planner

from .problem import ReduceProblem, reduce_geometry

SCRATCH_BYTES = 24 << 20
"""The most memory for an input's copies and partials. With the kernels' own scratch it stays under 32 MiB."""


class Task(NamedTuple):
    """A call of a reduction with its options worked out. Its input is not empty."""

    recipe: Recipe
    input: Operand
    dims: tuple[int, ...]  # The reduced ones.
    length: int  # The number of elements in a row.
    out: Operand
    element: torch.dtype  # What a kernel must read. If the input has another dtype, it needs converting.
    drop_nan: bool  # Whether that conversion must first turn each NaN into zero.

    @property
    def written_dtype(self) -> torch.dtype:
        """The dtype of the results that a kernel writes: that of `out`, unless they need converting."""
        computed, wanted = self.recipe.result, self.out.dtype
        counts_for_a_float = computed in INTEGERS and wanted.is_floating_point
        return computed if counts_for_a_float or computed.itemsize != wanted.itemsize else wanted

    @property
    def out_is_contiguous(self) -> bool:
        """Whether a kernel that writes contiguous results can write them straight into `out`."""
        return self.out.dense_in(range(len(self.out.shape))[::-1]) and self.written_dtype == self.out.dtype


def first_stage(recipe: Recipe) -> Recipe:
    """Returns the recipe that reduces elements to partials."""
    return recipe._replace(result=recipe.accumulator, finish=Finish.NONE) if recipe.ordered else recipe


def later_stage(recipe: Recipe) -> Recipe:
    """Returns the recipe that reduces partials to partials. It does not, for example, square them again."""
    first = first_stage(recipe)
    return first._replace(element=first.result, lift=Lift.SAME if first.arithmetic else first.lift)


def reduce_last_dim(planner: Planner, recipe: Recipe, input: Operand, out: Operand) -> None:
    """Adds one stage, whose input has at most two other dims."""
    problem = ReduceProblem.of(recipe, input, [len(input.shape) - 1], out)
    assert problem is not None
    planner.solve(problem, input=input, out=out)


def finish_partials(planner: Planner, task: Task, partials: Operand, out: Operand) -> None:
    """Adds the last stage of some of the task's rows, from `partials` [rows, any] to `out` [rows].

    Both are contiguous. For an ordered recipe, the partials must be the totals of the rows' chunks.
    """
    recipe, length = task.recipe, task.length
    if not recipe.ordered:
        reduce_last_dim(planner, later_stage(recipe), partials, out)
        return
    # The geometry is that of the original rows, as if contiguous, since a mean divides by their length.
    geometry = reduce_geometry([(out.shape[0], length, 1)], [(length, 1)], any_order=False)
    assert geometry is not None
    problem = ReduceProblem(out.device, recipe, geometry, 0, out.misalignment, folds_only=True)
    planner.solve(problem, input=partials, out=out)


@contextmanager
def contiguous_results(planner: Planner, task: Task) -> Iterator[Operand]:
    """Yields where a kernel can write contiguous results: `out`, or a temporary that is then copied to it."""
    if task.out_is_contiguous:
        yield task.out
    else:
        results = planner.temporary(task.out.shape, task.written_dtype)
        yield results
        planner.copy(task.out, results)
