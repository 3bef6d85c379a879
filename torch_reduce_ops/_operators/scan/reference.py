"""The scan in plain torch operators: Sklansky's scan within each chunk, and a carry across chunks.

Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary tree, and the
chunks' totals are added from left to right. A subtree is an aligned power of two of a chunk's elements, or
their sum.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from torch_reduce_ops._backends.reference import view_as
from torch_reduce_ops._core.program import Program
from torch_reduce_ops._core.recipe import CHUNK, Lift

from ..along_lines import AlongLines


def _scan_chunk(values: Tensor) -> Tensor:
    """Scans along dim 1. At each level, a subtree's upper half adds its lower half's total.

    For example, [a, b, c, d] becomes [a, a+b, c, c+d], and then [a, a+b, (a+b)+c, (a+b)+(c+d)].
    """
    positions = torch.arange(values.shape[1], device=values.device)
    for level in range((values.shape[1] - 1).bit_length()):
        half = 1 << level
        lower_total = values[:, positions // half * half - 1]
        is_upper = (positions & half) != 0
        values = torch.where(is_upper[:, None], lower_total + values, values)
    return values


def _scan(problem: AlongLines, input: Tensor, out: Tensor) -> None:
    """Views `input` as (outer, length, inner), and writes its prefixes along `length` to `out`.

    The recipe gives the dtypes, and its `lift` says whether an element counts only as zero or nonzero.
    """
    recipe, lines = problem.recipe, problem.lines
    values = view_as(input, recipe.element, lines.shape, lines.strides)
    values = (values != 0 if recipe.lift is Lift.NONZERO else values).to(recipe.accumulator)
    carry = torch.zeros_like(values[:, :1])
    for start in range(0, lines.length, CHUNK):
        prefixes = carry + _scan_chunk(values[:, start : start + CHUNK])
        out.detach().view(lines.shape)[:, start : start + CHUNK] = prefixes
        carry = prefixes[:, -1:]


def plan(problem: AlongLines) -> Program:
    return Program.of_one_step("tree", partial(_scan, problem), "input", "out")
