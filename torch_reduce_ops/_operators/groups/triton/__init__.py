"""Reductions over groups in Triton: chooses the tile, and strings the launches together."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import WARP, has_pdl
from torch_reduce_ops._backends.triton import architecture_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.reducers import COMBINES, FINISHES, LIFTS
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.recipe import CHUNK, Lift

from ..problem import GroupProblem, with_offsets
from .kernels import CHUNKS, GROUPS, PIECES, group_kernel, store_group


class Destination(NamedTuple):
    """Where the kernel puts its totals: a Triton function that stores them, and what that is given."""

    store: Any
    options: int
    keys: torch.dtype
    integers: tuple[int, ...]
    allows_wide_rows: bool = True  # Whether the results of neighbouring lines are neighbours too.
    has_short_groups: bool = False
    order: torch.dtype = torch.int64


def partial_sizes(lines: Lines) -> list[int]:
    """The elements of scratch memory for the pieces' totals, and for the chunks'."""
    return [lines.outer * (lines.length // each) * lines.inner for each in (tuning.GROUP_PIECE, CHUNK)]


def plan_launches(problem: GroupProblem, architecture: int, to: Destination | None = None) -> list[Launch]:
    recipe, lines, size = problem.recipe, problem.lines, problem.recipe.element.itemsize
    to = to or Destination(store_group, 0, torch.int64, (problem.groups, lines.inner, 0, 0, 0, 0, 0))
    is_wide = lines.wide and to.allows_wide_rows
    usual_step = tuning.GROUP_STEP_ROWS if is_wide else tuning.GROUP_STEP_ELEMENTS
    width, vector, warps = 1, 1, 1
    if is_wide:
        width = min(next_power_of_two(lines.inner), tuning.WIDEST_GROUP_TILE)
        vector = lines.vector(size, problem.misalignment)
        warps = 1 if width == tuning.WIDEST_GROUP_TILE else tuning.GROUP_TILE_WARPS
    numbers, partials = Pointer(torch.int64, 8), Pointer(recipe.accumulator, VECTOR_BYTES)
    input, out = (Pointer(each, min(vector * each.itemsize, VECTOR_BYTES)) for each in recipe[:2])

    def launch(stage: int, items: int) -> Launch:
        step = tuning.SHORT_GROUP_STEP if to.has_short_groups and stage == GROUPS.value else usual_step
        height = tuning.GROUP_TILE_ELEMENTS // step
        if is_wide:
            height = max(warps * WARP * min(vector, VECTOR_BYTES // 4) // width, 1)
        constants = (
            ("STAGE", stage),
            ("HEIGHT", height),
            ("WIDTH", width),
            ("VECTOR", vector),
            ("PIECE", tuning.GROUP_PIECE),
            ("STEP", step),
            ("LIFT", LIFTS[recipe.lift]),
            ("COMBINE", COMBINES[recipe.combine]),
            ("FINISH", FINISHES[recipe.finish]),
            ("IDENTITY", recipe.identity),
            ("IS_NORM", recipe.lift is Lift.SQUARE),
            ("GATHERS", problem.by_index),
            ("STORE", to.store),
            ("STORE_OPTIONS", to.options),
            ("PDL", has_pdl(architecture)),
        )
        order, keys = (Pointer(each, each.itemsize) for each in (to.order, to.keys))
        pointers = input, numbers, order, partials, partials, out, keys
        variant = Variant(group_kernel, pointers, constants, warps, stage == GROUPS.value, stages=1)
        # With nothing to reduce, the groups are still checked.
        tasks = max(lines.outer * ceil_div(lines.inner, width), 1) * items
        integers = *lines, problem.groups, items, problem.groups.bit_length(), *to.integers
        return Launch(variant, ceil_div(tasks, height), integers, architecture)

    stages = {PIECES.value: lines.length // tuning.GROUP_PIECE, CHUNKS.value: lines.length // CHUNK}
    return [launch(*each) for each in {**stages, GROUPS.value: max(problem.groups, 1)}.items() if each[1]]


def plan(problem: GroupProblem) -> Kernel:
    lines, architecture = problem.lines, architecture_of(problem.device)
    launches = plan_launches(problem, architecture)
    sizes = partial_sizes(lines)

    def reduce(input: Tensor, offsets: Tensor, order: Tensor | None, out: Tensor) -> None:
        partials = [
            input.new_empty(size, dtype=problem.recipe.accumulator) if size else None for size in sizes
        ]
        for launch in launches:
            launch(input, offsets, order, *partials, out, None)

    return Kernel(
        ("across rows" if lines.wide else "along lines") + ", after a sort" * problem.by_index,
        with_offsets(problem, reduce),
    )
