"""Plain elementwise torch operators: the definition of every result. Slow, and runs anywhere."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._core.recipe import CHUNK, Combine, Finish, Lift, Recipe

Pair = Callable[[Tensor, Tensor], Tensor]


def why_unavailable() -> str | None:
    return None


def why_not(device: torch.device) -> str | None:
    return None


def view_as(tensor: Tensor, dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    return tensor.detach().view(dtype).as_strided(sizes, strides)


def tree(values: Tensor, combine: Pair) -> Tensor:
    """Combines neighbours along the last dim until one is left."""
    while values.shape[-1] > 1:
        paired = values.shape[-1] // 2 * 2
        level = combine(values[..., 0:paired:2], values[..., 1:paired:2])
        values = torch.cat([level, values[..., paired:]], -1)
    return values[..., 0]


def in_fixed_order(values: Tensor, combine: Pair = torch.add, identity: float = 0) -> Tensor:
    """Over the last dim, which is not empty."""
    whole = values.shape[-1] // CHUNK * CHUNK
    chunks = list(tree(values[..., :whole].unflatten(-1, (-1, CHUNK)), combine).unbind(-1)) if whole else []
    if whole < values.shape[-1]:
        chunks.append(tree(values[..., whole:], combine))
    return functools.reduce(combine, chunks, torch.full_like(chunks[0], identity))


def square_root(value: Tensor) -> Tensor:
    """Correctly rounded, which torch.sqrt is not on the CPU."""
    if value.device.type != "cpu":
        return value.sqrt()
    # Rounding a float64 root again to float32 is safe: float64 has over twice the digits.
    roots = [math.nan if each < 0 else math.sqrt(each) for each in value.flatten().tolist()]
    return torch.tensor(roots, dtype=torch.float64, device="cpu").view(value.shape).to(value.dtype)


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


def reduce_rows(rows: Tensor, recipe: Recipe) -> Tensor:
    """Over the last dim, which is not empty."""
    if recipe.lift is Lift.NONZERO:
        values = (rows != 0).to(recipe.accumulator)
    else:
        values = _LIFT[recipe.lift](rows.to(recipe.accumulator))
    if recipe.indexed:
        return _first_extreme(values, recipe.combine is Combine.ARGMAX)
    if not recipe.ordered:
        return tree(values, _COMBINE[recipe.combine])
    return finished(in_fixed_order(values, _COMBINE[recipe.combine], recipe.identity), recipe, rows.shape[-1])


def fold_chunks(chunks: Tensor, recipe: Recipe) -> Tensor:
    """Their totals lie along the last dim."""
    start = torch.full_like(chunks[..., 0], recipe.identity)
    return functools.reduce(_COMBINE[recipe.combine], chunks.unbind(-1), start)


def finished(total: Tensor, recipe: Recipe, length: int) -> Tensor:
    if recipe.finish is Finish.DIVIDE_BY_LENGTH:
        # By a tensor: torch multiplies by the reciprocal of a number.
        return total / torch.full_like(total, length)
    return square_root(total) if recipe.finish is Finish.SQUARE_ROOT else total
