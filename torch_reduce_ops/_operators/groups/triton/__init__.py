"""Reductions over groups in Triton: chooses the tile, and strings the launches together."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import WARP, has_pdl
from torch_reduce_ops._backends.triton import architecture_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.reducers import COMBINES, FINISHES, LIFTS
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK, Lift

from ..problem import GroupProblem, with_offsets
from .kernels import CHUNKS, GROUPS, PIECES, group_kernel


def plan_launches(problem: GroupProblem, architecture: int) -> list[Launch]:
    recipe, lines, size = problem.recipe, problem.lines, problem.recipe.element.itemsize
    height, width, vector, warps = tuning.GROUP_TILE_ELEMENTS // tuning.GROUP_STEP_ELEMENTS, 1, 1, 1
    if lines.wide:
        width = min(next_power_of_two(lines.inner), tuning.WIDEST_GROUP_TILE)
        vector = lines.vector(size, problem.misalignment)
        warps = 1 if width == tuning.WIDEST_GROUP_TILE else tuning.GROUP_TILE_WARPS
        height = max(warps * WARP * min(vector, VECTOR_BYTES // 4) // width, 1)
    numbers, partials = Pointer(torch.int64, 8), Pointer(recipe.accumulator, VECTOR_BYTES)
    input, out = (Pointer(each, min(vector * each.itemsize, VECTOR_BYTES)) for each in recipe[:2])

    def launch(stage: int, items: int) -> Launch:
        constants = (
            ("STAGE", stage),
            ("HEIGHT", height),
            ("WIDTH", width),
            ("VECTOR", vector),
            ("PIECE", tuning.GROUP_PIECE),
            ("STEP", tuning.GROUP_STEP_ROWS if lines.wide else tuning.GROUP_STEP_ELEMENTS),
            ("LIFT", LIFTS[recipe.lift]),
            ("COMBINE", COMBINES[recipe.combine]),
            ("FINISH", FINISHES[recipe.finish]),
            ("IDENTITY", recipe.identity),
            ("IS_NORM", recipe.lift is Lift.SQUARE),
            ("GATHERS", problem.by_index),
            ("PDL", has_pdl(architecture)),
        )
        pointers = input, numbers, numbers, partials, partials, out
        variant = Variant(group_kernel, pointers, constants, warps, stage == GROUPS.value, stages=1)
        # With nothing to reduce, the groups are still checked.
        tasks = max(lines.outer * ceil_div(lines.inner, width), 1) * items
        integers = *lines, problem.groups, items, problem.groups.bit_length()
        return Launch(variant, ceil_div(tasks, height), integers, architecture)

    stages = {PIECES.value: lines.length // tuning.GROUP_PIECE, CHUNKS.value: lines.length // CHUNK}
    return [launch(*each) for each in {**stages, GROUPS.value: max(problem.groups, 1)}.items() if each[1]]


def plan(problem: GroupProblem) -> Kernel:
    lines, architecture = problem.lines, architecture_of(problem.device)
    launches = plan_launches(problem, architecture)
    sizes = [lines.outer * (lines.length // each) * lines.inner for each in (tuning.GROUP_PIECE, CHUNK)]

    def reduce(input: Tensor, offsets: Tensor, order: Tensor | None, out: Tensor) -> None:
        partials = [
            input.new_empty(size, dtype=problem.recipe.accumulator) if size else None for size in sizes
        ]
        for launch in launches:
            launch(input, offsets, order, *partials, out)

    return Kernel(
        ("across rows" if lines.wide else "along lines") + ", after a sort" * problem.by_index,
        with_offsets(problem, reduce),
    )
