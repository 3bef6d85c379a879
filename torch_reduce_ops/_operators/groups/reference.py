"""Each group as a plain reduction. It reads the groups on the host."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.reference import reduce_rows, view_as
from torch_reduce_ops._core.recipe import Finish, Lift

from .problem import GroupProblem, check_groups, with_offsets


def plan(problem: GroupProblem) -> Kernel:
    recipe, lines = problem.recipe, problem.lines
    # The 2-norm of one element is its size, even where its square is out of range.
    of_one = recipe._replace(lift=Lift.ABS, finish=Finish.NONE) if recipe.lift is Lift.SQUARE else recipe

    def reduce(input: Tensor, offsets: Tensor, order: Tensor | None, out: Tensor) -> None:
        rows = view_as(input, recipe.element, lines[:3], lines[3:]).mT
        results = out.detach().view(recipe.result).view(lines.outer, problem.groups, lines.inner).mT
        results.fill_(math.nan if recipe.finish is Finish.DIVIDE_BY_LENGTH else recipe.identity)
        lengths = offsets.diff()
        for length in set(lengths.tolist()) - {0}:
            chosen = lengths == length
            places = offsets[:-1][chosen, None] + torch.arange(length, device=offsets.device)
            values = rows[..., places if order is None else order[places]]
            results[..., chosen] = reduce_rows(values, of_one if length == 1 else recipe).to(recipe.result)

    def run(input: Tensor, given: Tensor, out: Tensor) -> None:
        if given.is_cuda:  # On the CPU that is done for every backend.
            check_groups(problem, given)
        if out.numel():
            with_offsets(problem, reduce)(input, given, out)

    return Kernel("tree", run)
