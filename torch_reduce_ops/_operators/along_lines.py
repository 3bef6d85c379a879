"""Plans a reduction's recipe along the lines of one dim, for groups and scans."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends import Kernel
from .._core.dtypes import copy_of, plain
from .._core.lines import Lines
from .._core.operand import Operand
from .._core.recipe import Lift, Recipe
from .reductions import Options, Reduction, converts_first, recipe_for


class AlongLines(NamedTuple):
    """The result is contiguous, in the recipe's dtype."""

    device: torch.device
    recipe: Recipe
    lines: Lines
    misalignment: int  # Of the input, or else of the result.


def plan_along_lines(
    reduction: Reduction,
    input: Operand,
    options: Options,
    result: Operand,
    choose: Callable[[AlongLines], Kernel],
) -> Kernel:
    """The kernel's first tensor is the input, and its last the result."""
    element = result.dtype if converts_first(input.dtype, options.dtype) else input.dtype
    recipe = recipe_for(reduction.steps(options.ord), element, result.dtype, length=0)
    copies_input = element != input.dtype or Lines.of(input, options.dim) is None
    copies_out = recipe.result.itemsize != result.dtype.itemsize or not result.dense_in(
        range(len(result.shape))[::-1]
    )
    read = Operand.contiguous(input.shape, element, input.device) if copies_input else input
    lines = Lines.of(read, options.dim)
    assert lines
    kernel = choose(
        AlongLines(input.device, recipe, lines, read.misalignment or result.misalignment * (not copies_out))
    )
    if not (copies_input or copies_out):
        return kernel

    def run(source: Tensor, *others: Tensor) -> None:
        if copies_input:
            source = copy_of(source, read.strides, element, reduction.lift is Lift.DROP_NAN)
        written = source.new_empty(result.shape, dtype=recipe.result) if copies_out else others[-1]
        kernel.run(source, *others[:-1], written)
        if copies_out:
            plain(others[-1]).copy_(written)

    notes = ", from a copy of the input" * copies_input + ", through a copy of the result" * copies_out
    return Kernel(kernel.name + notes, run)
