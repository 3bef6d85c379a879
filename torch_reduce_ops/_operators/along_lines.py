"""Plans the copies that bring a reduction over groups, or a scan, into the layout that its kernels take.

Those kernels see the input as (outer, length, inner), and work along the middle dim. A *line* is `input[o, :,
i]`. A *recipe* (`_core/recipe.py`) gives the kernel's dtypes and says how elements are combined.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .._core.lines import Lines
from .._core.operand import Operand
from .._core.recipe import Lift, Recipe
from .._runtime.planner import Planner
from .reductions import Options, Reduction, converts_first, recipe_for


class AlongLines(NamedTuple):
    """A recipe to apply along each line of an input. The result is contiguous, in the recipe's dtype."""

    device: torch.device
    recipe: Recipe
    lines: Lines
    aligned: bool  # Whether the input and the result both start at a multiple of 16 bytes.


@contextmanager
def along_lines(
    planner: Planner, reduction: Reduction, options: Options, input: Operand, result: Operand
) -> Iterator[tuple[AlongLines, Operand, Operand]]:
    """Yields a description of the kernel's work, the tensor that it reads, and the tensor that it writes.

    The tensors are `input` and `result` themselves if their dtypes and layouts allow it. Otherwise they are
    temporaries, whose copies are planned before and after the steps that the `with` block adds.
    """
    element = result.dtype if converts_first(input.dtype, options.dtype) else input.dtype
    # `length` matters only to a norm of exactly one element, so 0 selects the general recipe.
    recipe = recipe_for(reduction.steps(options.ord), element, result.dtype, length=0)
    if element != input.dtype or Lines.of(input, options.dim) is None:
        input = planner.copy_of(input, element, drop_nan=reduction.lift is Lift.DROP_NAN)
    lines = Lines.of(input, options.dim)
    assert lines is not None

    out, is_contiguous = result, result.dense_in(range(len(result.shape))[::-1])
    if recipe.result.itemsize != result.dtype.itemsize or not is_contiguous:
        out = planner.temporary(result.shape, recipe.result)
    yield AlongLines(input.device, recipe, lines, not (input.misalignment or out.misalignment)), input, out
    if out is not result:
        planner.copy(result, out)
