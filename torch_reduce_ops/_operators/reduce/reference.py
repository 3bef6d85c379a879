"""The definition of every reduction."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.reference import Pair, in_fixed_order, square_root, tree, view_as
from torch_reduce_ops._core.recipe import Combine, Finish, Lift, Recipe

from .problem import ReduceProblem


def _extreme(greatest: bool) -> Pair:
    def combine(a: Tensor, b: Tensor) -> Tensor:
        first = a > b if greatest else a < b
        if a.is_floating_point():
            first |= a.isnan() | ((a == b) & (a.signbit() != greatest))
        return torch.where(first, a, b)

    return combine


_COMBINE: dict[Combine, Pair] = {
    Combine.ADD: torch.add,
    Combine.MULTIPLY: torch.mul,
    Combine.MAX: _extreme(True),
    Combine.MIN: _extreme(False),
    Combine.OR: torch.bitwise_or,
    Combine.AND: torch.bitwise_and,
    Combine.XOR: torch.bitwise_xor,
}

_LIFT: dict[Lift, Callable[[Tensor], Tensor]] = {
    Lift.SAME: lambda x: x,
    Lift.DROP_NAN: lambda x: x.masked_fill(x.isnan(), 0),
    Lift.ABS: torch.abs,
    Lift.SQUARE: lambda x: x * x,
}


def _first_extreme(values: Tensor, greatest: bool) -> Tensor:
    extreme = tree(values, _extreme(greatest)).unsqueeze(-1)
    places = torch.arange(values.shape[-1], device=values.device)
    hits = (values == extreme) | values.isnan()
    return tree(torch.where(hits, places, values.shape[-1]), torch.minimum)


def _reduce_rows(rows: Tensor, recipe: Recipe) -> Tensor:
    if recipe.lift is Lift.NONZERO:
        values = (rows != 0).to(recipe.accumulator)
    else:
        values = _LIFT[recipe.lift](rows.to(recipe.accumulator))
    if recipe.indexed:
        return _first_extreme(values, recipe.combine is Combine.ARGMAX)
    if not recipe.ordered:
        return tree(values, _COMBINE[recipe.combine])
    total = in_fixed_order(values, _COMBINE[recipe.combine], recipe.identity)
    if recipe.finish is Finish.DIVIDE_BY_LENGTH:
        # By a tensor: torch multiplies by the reciprocal of a number.
        return total / torch.full_like(total, rows.shape[-1])
    return square_root(total) if recipe.finish is Finish.SQUARE_ROOT else total


def plan(problem: ReduceProblem) -> Kernel:
    g, recipe = problem.geometry, problem.recipe
    sizes = g.outer, g.inner, g.runs, g.run_length
    strides = g.outer_stride, g.inner_stride, g.run_stride, g.reduce_stride

    def run(input: Tensor, out: Tensor) -> None:
        totals = _reduce_rows(view_as(input, recipe.element, sizes, strides).flatten(2), recipe)
        view_as(out, recipe.result, sizes[:2], (g.out_outer_stride, g.out_inner_stride)).copy_(totals)

    return Kernel("tree", run)
