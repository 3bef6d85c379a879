"""The `reference` backend, which defines every result by plain elementwise torch operators.

It is slow, but runs on any device. This module has the two things that each operator's reference.py builds
on.

The *fixed order* (docs/order.md) is how floats are added: as a binary tree within each *chunk* of 8192
elements, and then the chunks from left to right. A *recipe* (`_core/recipe.py`) describes a reduction in
three steps: *lift* each element (by squaring it, for example), *combine* the values two at a time, and
*finish* the total (by taking its root).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._core.recipe import CHUNK, Combine, Finish, Lift, Recipe

Combiner = Callable[[Tensor, Tensor], Tensor]


def why_unavailable() -> str | None:
    return None


def why_not(device: torch.device) -> str | None:
    return None


def view_as(tensor: Tensor, dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Reinterprets the memory from the tensor's first element on, as a kernel given its address would."""
    return tensor.detach().view(dtype).as_strided(sizes, strides)


def tree(values: Tensor, combine: Combiner) -> Tensor:
    """Combines neighbours along the last dim, level by level. An odd one out moves up a level unchanged."""
    while values.shape[-1] > 1:
        paired = values.shape[-1] // 2 * 2
        level = combine(values[..., 0:paired:2], values[..., 1:paired:2])
        values = torch.cat([level, values[..., paired:]], -1)
    return values[..., 0]


def in_fixed_order(values: Tensor, combine: Combiner = torch.add, identity: float = 0) -> Tensor:
    """Reduces the last dim, which is not empty: a tree in each chunk, then the chunks from left to right."""
    tail = values.shape[-1] // CHUNK * CHUNK  # Where the last whole chunk ends.
    totals = list(tree(values[..., :tail].unflatten(-1, (-1, CHUNK)), combine).unbind(-1)) if tail else []
    if tail < values.shape[-1]:
        totals.append(tree(values[..., tail:], combine))
    return functools.reduce(combine, totals, torch.full_like(totals[0], identity))


def square_root(value: Tensor) -> Tensor:
    """Returns the correctly rounded square root. On the CPU, `torch.sqrt` is not correctly rounded."""
    if value.device.type != "cpu":
        return value.sqrt()
    # Rounding a float64 root again to float32 is safe: float64 has over twice the digits.
    roots = [math.nan if number < 0 else math.sqrt(number) for number in value.flatten().tolist()]
    return torch.tensor(roots, dtype=torch.float64, device="cpu").view(value.shape).to(value.dtype)


def _extreme(greatest: bool) -> Combiner:
    """Returns a maximum or a minimum in which NaN wins, and +0.0 is greater than -0.0."""

    def combine(a: Tensor, b: Tensor) -> Tensor:
        a_wins = a > b if greatest else a < b
        if a.is_floating_point():
            a_wins |= a.isnan() | ((a == b) & (a.signbit() != greatest))
        return torch.where(a_wins, a, b)

    return combine


_COMBINE: dict[Combine, Combiner] = {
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
    """Returns the index along the last dim of the first NaN, or else of the first extreme."""
    extreme = tree(values, _extreme(greatest)).unsqueeze(-1)
    indices = torch.arange(values.shape[-1], device=values.device)
    is_extreme = (values == extreme) | values.isnan()
    return tree(torch.where(is_extreme, indices, values.shape[-1]), torch.minimum)


def reduce_rows(rows: Tensor, recipe: Recipe) -> Tensor:
    """Applies a recipe to the last dim, which is not empty. The results are not rounded to their dtype."""
    if recipe.lift is Lift.NONZERO:
        values = (rows != 0).to(recipe.accumulator)
    else:
        values = _LIFT[recipe.lift](rows.to(recipe.accumulator))
    if recipe.indexed:
        return _first_extreme(values, recipe.combine is Combine.ARGMAX)
    if not recipe.ordered:
        return tree(values, _COMBINE[recipe.combine])
    return finished(in_fixed_order(values, _COMBINE[recipe.combine], recipe.identity), recipe, rows.shape[-1])


def fold_chunks(chunks: Tensor, recipe: Recipe, length: int) -> Tensor:
    """Finishes rows of `length` elements from their chunks' totals, which lie along the last dim."""
    start = torch.full_like(chunks[..., 0], recipe.identity)
    return finished(functools.reduce(_COMBINE[recipe.combine], chunks.unbind(-1), start), recipe, length)


def finished(total: Tensor, recipe: Recipe, length: int) -> Tensor:
    """Applies the recipe's last step to the totals of rows of `length` elements."""
    if recipe.finish is Finish.DIVIDE_BY_LENGTH:
        # The divisor is a tensor, because torch would multiply by the reciprocal of a number.
        return total / torch.full_like(total, length)
    return square_root(total) if recipe.finish is Finish.SQUARE_ROOT else total
