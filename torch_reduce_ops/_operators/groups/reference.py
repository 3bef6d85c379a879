"""Reductions over groups in plain torch operators. It reads the groups' lengths on the host."""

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
    """Gathers all the groups of one length into a dense tensor, and reduces that like any other."""
    if not out.numel():
        return
    recipe, lines = problem.recipe, problem.lines
    # The 2-norm of one element is its absolute value, even where its square is out of range.
    of_one = recipe._replace(lift=Lift.ABS, finish=Finish.NONE) if recipe.lift is Lift.SQUARE else recipe
    elements = view_as(input, recipe.element, lines.shape, lines.strides).mT
    results = out.detach().view(recipe.result).view(lines.outer, problem.groups, lines.inner).mT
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
