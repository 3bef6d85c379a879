"""Reductions on the CPU, by csrc/cpu/reduce/."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cpu import cpu_kernel
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.recipe import Combine, Recipe

from .problem import Geometry, ReduceProblem


@mirrors("cpu/reduce/params.h")
class ReduceParams(NamedTuple):
    recipe: Recipe
    geometry: Geometry


@mirrors("cpu/reduce/params.h")
class FoldParams(NamedTuple):
    element: torch.dtype
    combine: Combine
    chunks: int
    rows: int


def plan(problem: ReduceProblem) -> Kernel:
    return cpu_kernel("tree", "reduce", ReduceParams(problem.recipe, problem.geometry))


def fold(chunks: Tensor, combine: Combine) -> Tensor:
    """Adds or multiplies along dim 0 from left to right, in float32 or float64."""
    chunks, totals = chunks.contiguous(), chunks.new_empty(chunks.shape[1:])
    cpu_kernel("fold", "fold", FoldParams(chunks.dtype, combine, len(chunks), totals.numel())).run(
        chunks, totals
    )
    return totals
