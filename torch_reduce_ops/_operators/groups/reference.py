"""Reductions over groups for the `reference` backend, which defines their bits with plain torch operators.

The input is seen as (outer, length, inner), and the groups lie along its middle dim. Group `g` has the
positions `offsets[g]:offsets[g + 1]`, which are looked up in the permutation `order` if there is one. The
`recipe` describes the reduction: what is applied to each element (`lift`), how two values are combined, and
what is applied to the total (`finish`). The groups' lengths are read on the host, which waits for a GPU.
"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from torch_reduce_ops._backends.reference import reduce_rows, view_as
from torch_reduce_ops._core.program import Program, ProgramBuilder
from torch_reduce_ops._core.recipe import Finish, Lift

from .problem import GroupProblem
from .sort import offsets_and_order


def _reduce(problem: GroupProblem, input: Tensor, offsets: Tensor, order: Tensor | None, out: Tensor) -> None:
    """For each length, gathers the groups of that length as the rows of a tensor, and reduces those."""
    if not out.numel():
        return
    recipe, lines = problem.recipe, problem.lines
    # The 2-norm of one element is its absolute value, even where its square is out of range.
    of_one = recipe._replace(lift=Lift.ABS, finish=Finish.NONE) if recipe.lift is Lift.SQUARE else recipe
    elements = view_as(input, recipe.element, lines.shape, lines.strides).mT
    results = out.detach().view(recipe.result).view(lines.outer, problem.groups, lines.inner).mT
    # Empty groups keep this value.
    results.fill_(math.nan if recipe.finish is Finish.DIVIDE_BY_LENGTH else recipe.identity)
    lengths = offsets.diff()
    for length in set(lengths.tolist()) - {0}:
        has_length = lengths == length
        positions = offsets[:-1][has_length, None] + torch.arange(length, device=offsets.device)
        values = elements[..., positions if order is None else order[positions]]
        results[..., has_length] = reduce_rows(values, of_one if length == 1 else recipe).to(recipe.result)


def plan(problem: GroupProblem) -> Program:
    builder = ProgramBuilder(problem.device)
    offsets, order = offsets_and_order(builder, problem)
    builder.add_step(partial(_reduce, problem), "input", offsets, order, "out")
    return builder.build("tree")
