"""A reduction in stages: parts of each row are reduced to partials, and those to the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._core.geometry import Dim, contiguous_strides
from torch_reduce_ops._core.recipe import Finish, Lift, Recipe
from torch_reduce_ops._runtime.rules import Planner

from .problem import ReduceProblem, reduce_geometry

SCRATCH_BYTES = 24 << 20
"""For an input's copies and partials. With the kernels' own scratch, that stays under 32 MiB."""

Run = Callable[[Tensor, Tensor], None]
Stage = Callable[[Tensor], Tensor]


class Stages(NamedTuple):
    """Plans each stage as a problem of its own. `recipe` and `length` are the whole reduction's."""

    device: torch.device
    choose: Planner
    recipe: Recipe
    length: int

    @property
    def first(self) -> Recipe:
        """From elements to partials."""
        recipe = self.recipe
        return recipe._replace(result=recipe.accumulator, finish=Finish.NONE) if recipe.ordered else recipe

    @property
    def later(self) -> Recipe:
        """From partials to partials."""
        first = self.first
        return first._replace(element=first.result, lift=Lift.SAME if first.arithmetic else first.lift)

    def stage(self, recipe: Recipe, kept: Sequence[Dim], row: Dim, misalignment: int = 0) -> Stage | None:
        """To a new, contiguous tensor with the sizes of `kept`. None if those dims do not merge to two."""
        sizes = [size for size, _ in kept]
        with_out = [(*dim, out) for dim, out in zip(kept, contiguous_strides(sizes), strict=True)]
        geometry = reduce_geometry(with_out, [row], False)
        if geometry is None:
            return None
        kernel = self.choose(ReduceProblem(self.device, recipe, geometry, misalignment, 0))

        def run(input: Tensor) -> Tensor:
            kernel.run(input, out := input.new_empty(sizes, dtype=recipe.result))
            return out

        return run

    def over_rows(self, recipe: Recipe, kept: Sequence[int], length: int) -> Stage:
        """For a contiguous input."""
        *strides, _ = contiguous_strides([*kept, length])
        stage = self.stage(recipe, [*zip(kept, strides, strict=True)], (length, 1))
        assert stage is not None
        return stage

    def last(self, kept: Sequence[int], partials: int, out_misalignment: int = 0) -> Run:
        """From a contiguous row of partials for each result. With an order, they are chunks' totals."""
        ordered = self.recipe.ordered
        recipe, length = (self.recipe, self.length) if ordered else (self.later, partials)
        geometry = reduce_geometry([(math.prod(kept), length, 1)], [(length, 1)], False)
        assert geometry is not None
        return self.choose(ReduceProblem(self.device, recipe, geometry, 0, out_misalignment, ordered)).run
