"""Plans reductions over groups in Triton, as up to three launches of one kernel (`kernels.py`).

The input is seen as (outer, length, inner), and the groups lie along its middle dim. A *line* is
`input[o, :, i]`, and a *row* is `input[o, position, :]`. Rows are *wide* if they are contiguous, and long
enough for threads to lie along them. Otherwise threads lie along a line.

A long group is cut into *chunks* of CHUNK rows, and those into *pieces* of PIECE_ROWS rows. The first launch
reduces the complete pieces, the second the complete chunks, and the third finishes each group. The first two
have a work item for each *window*, which is an aligned range of the input as long as a piece or a chunk.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_reduce_ops._backends.gpu import WARP, has_pdl
from torch_reduce_ops._backends.triton import architecture_of
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.reducers import COMBINES, FINISHES, LIFTS
from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import Argument, Program, ProgramBuilder
from torch_reduce_ops._core.recipe import CHUNK, Lift

from ..problem import GroupProblem
from ..sort import offsets_and_order
from . import tuning
from .kernels import CHUNKS, GROUPS, PIECES, group_kernel, store_group


class Epilogue(NamedTuple):
    """How the kernel stores each group's total. A scatter passes one that combines it into its target."""

    store: Any  # A Triton function with the parameters of `store_group`.
    out: Argument
    # The next three become the kernel's parameters that start with `out_`, which only `store` reads.
    size: int  # The size of `out` in the dim that is reduced.
    inner: int  # The size of its inner dim. A scatter passes the size of its inner dim of lines.
    strides: Sequence[int] = (0, 0, 0, 0, 0)  # A scatter's target strides, in the order of `Scatter.axes`.
    options: int = 0  # Compile-time flags for `store`.
    keys: Operand | None = None  # A scatter's sorted keys, which say where each group's total goes.
    allows_wide_rows: bool = True  # Whether neighbouring lines have neighbouring results in `out`.


def add_launches(
    builder: ProgramBuilder,
    problem: GroupProblem,
    input: Argument,
    offsets: Argument,
    order: Operand | None,
    epilogue: Epilogue,
    has_short_groups: bool = False,
) -> None:
    """Adds the launches that reduce the groups of `input`, and hand each total to the epilogue.

    Group `g` has the rows `offsets[g]:offsets[g + 1]`, which are looked up in `order` if there is one.
    `has_short_groups` says that groups average only a few rows, and affects only the speed.
    """
    recipe, lines, architecture = problem.recipe, problem.lines, architecture_of(problem.device)
    is_wide = lines.wide and epilogue.allows_wide_rows
    width, vector, warps = 1, 1, 1
    if is_wide:
        most_columns = (
            tuning.MOST_TILE_COLUMNS_OF_HALVES if recipe.element in HALVES else tuning.MOST_TILE_COLUMNS
        )
        width = min(next_power_of_two(lines.inner), most_columns)
        vector = lines.elements_per_load(recipe.element.itemsize, problem.aligned)
        warps = 1 if width >= tuning.MOST_TILE_COLUMNS else tuning.WARPS_FOR_SHORT_ROWS
    # A band is `width` neighbouring lines. There is at least one band, so that the kernel checks the offsets
    # even if there is nothing to reduce.
    bands = max(lines.outer * ceil_div(lines.inner, width), 1)

    piece_windows, chunk_windows = lines.length // tuning.PIECE_ROWS, lines.length // CHUNK
    piece_totals = builder.temporary([lines.outer, piece_windows, lines.inner], recipe.accumulator)
    chunk_totals = builder.temporary([lines.outer, chunk_windows, lines.inner], recipe.accumulator)
    order_dtype = torch.int64 if order is None else order.dtype
    key_dtype = torch.int64 if epilogue.keys is None else epilogue.keys.dtype
    tensors = input, offsets, order, piece_totals, chunk_totals, epilogue.out, epilogue.keys
    pointers = (
        Pointer(recipe.element, vector * recipe.element.itemsize),
        Pointer(torch.int64, 8),
        Pointer(order_dtype, order_dtype.itemsize),
        Pointer(recipe.accumulator, VECTOR_BYTES),
        Pointer(recipe.accumulator, VECTOR_BYTES),
        Pointer(recipe.result, min(vector * recipe.result.itemsize, VECTOR_BYTES)),
        Pointer(key_dtype, key_dtype.itemsize),
    )
    out_layout = epilogue.size, epilogue.inner, *epilogue.strides

    # Each stage's number of work items.
    stages = {PIECES.value: piece_windows, CHUNKS.value: chunk_windows, GROUPS.value: max(problem.groups, 1)}
    for stage, items in stages.items():
        if not items:
            continue
        step = tuning.WIDE_STEP_ROWS if is_wide else tuning.NARROW_STEP_ELEMENTS
        if has_short_groups and stage == GROUPS.value:
            step = tuning.SHORT_GROUP_STEP_ROWS
        # A Triton program takes `height` tasks, each of which is one item in one band.
        height = tuning.NARROW_TILE_ELEMENTS // step
        if is_wide:  # A thread takes one vector of a row, but no more columns than a vector of float32 has.
            height = max(warps * WARP * min(vector, VECTOR_BYTES // 4) // width, 1)
        constants = (
            ("STAGE", stage),
            ("HEIGHT", height),
            ("WIDTH", width),
            ("VECTOR", vector),
            ("PIECE", tuning.PIECE_ROWS),
            ("STEP", step),
            ("LIFT", LIFTS[recipe.lift]),
            ("COMBINE", COMBINES[recipe.combine]),
            ("FINISH", FINISHES[recipe.finish]),
            ("IDENTITY", recipe.identity),
            ("IS_NORM", recipe.lift is Lift.SQUARE),
            ("GATHERS", order is not None),
            ("STORE", epilogue.store),
            ("STORE_OPTIONS", epilogue.options),
            ("PDL", has_pdl(architecture)),
        )
        variant = Variant(group_kernel, pointers, constants, warps, asserts=stage == GROUPS.value, stages=1)
        # These are the kernel's parameters from `outer` to `out_inner_stride`.
        integers = *lines, problem.groups, items, problem.groups.bit_length(), *out_layout
        launch = Launch(variant, ceil_div(bands * items, height), integers, architecture)
        builder.add_step(launch, *tensors)


def plan(problem: GroupProblem) -> Program:
    builder = ProgramBuilder(problem.device)
    offsets, order = offsets_and_order(builder, problem)
    epilogue = Epilogue(store_group, "out", problem.groups, problem.lines.inner)
    add_launches(builder, problem, "input", offsets, order, epilogue)
    name = "across rows" if problem.lines.wide else "along lines"
    return builder.build(name if order is None else f"{name}, after a sort")
