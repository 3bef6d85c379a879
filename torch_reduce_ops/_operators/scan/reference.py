"""Prefixes of the fixed order, by Sklansky's scan."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.reference import view_as
from torch_reduce_ops._core.recipe import CHUNK, Lift

from ..along_lines import AlongLines


def _within_chunk(values: Tensor) -> Tensor:
    """At each level, an upper half adds its lower half's total to each of its elements."""
    places = torch.arange(values.shape[1], device=values.device)
    for level in range((values.shape[1] - 1).bit_length()):
        lower = values[:, (places >> level << level) - 1]
        values = torch.where((places >> level & 1 == 1)[:, None], lower + values, values)
    return values


def plan(problem: AlongLines) -> Kernel:
    recipe, lines = problem.recipe, problem.lines

    def run(input: Tensor, out: Tensor) -> None:
        values = view_as(input, recipe.element, lines[:3], lines[3:])
        values = (values != 0 if recipe.lift is Lift.NONZERO else values).to(recipe.accumulator)
        carry = torch.zeros_like(values[:, :1])
        for chunk, results in zip(
            values.split(CHUNK, 1), out.detach().view(lines[:3]).split(CHUNK, 1), strict=True
        ):
            prefixes = carry + _within_chunk(chunk)
            results.copy_(prefixes)
            carry = prefixes[:, -1:]

    return Kernel("tree", run)
