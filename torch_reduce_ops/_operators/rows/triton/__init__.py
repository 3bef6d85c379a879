"""The `triton` backend of the row operators: chooses a tile, and lists the launches.

One launch of `row_kernel` (kernel.py) is enough, except for the gradients of a norm's parameters, a total
loss, and the variances of a few very long rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_reduce_ops._backends.gpu import WARP, has_pdl
from torch_reduce_ops._backends.triton import architecture_of
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant, double_bits
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.program import Program, ProgramBuilder
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import BUFFERS, Formula, Rows, RowsProblem, kernel_arguments
from ..subtrees import chunks_of, plan_in_groups, sample_grads, sum_into_parameter_grads
from ..total_loss import plan_total_loss
from . import norms, passes, tuning, variances
from .kernel import row_kernel

_MULTIPROCESSOR_REGISTERS, _MAX_THREAD_REGISTERS = 1 << 16, 255


class _Tile(NamedTuple):
    """What one Triton program takes at a time: `width` elements of each of `height` rows."""

    height: int
    width: int
    warps: int


def _choose_tile(rows: Rows, length: int) -> _Tile:
    """Returns the tile for sums over `length` elements. One that is wider than a chunk is never needed."""
    width = min(max(next_power_of_two(length), tuning.MIN_TILE_WIDTH), CHUNK)
    elements = tuning.LAYER_NORM_TILE_ELEMENTS if rows.parameter_grads == 2 else tuning.TILE_ELEMENTS
    height = max(1, elements // width)
    per_thread = tuning.THREAD_ELEMENTS // rows.operands
    if rows.element == torch.float64:
        per_thread //= 2
    elif rows.takes_max and not rows.writes_rows and length <= width:
        per_thread *= 2  # `exp` leaves few instructions for a thread's own overhead.
    return _Tile(height, width, max(1, height * width // per_thread // WARP))


def _choose_group(rows: Rows, tile: _Tile) -> int:
    """Returns how many rows make each partial sum of a norm's parameter gradients.

    The GPU runs the groups in waves. The best size moves the fewest bytes, one wave after another.
    """
    if not rows.parameter_grads or rows.length > tile.width or rows.formula is Formula.GROUP_NORM:
        return 1
    programs = max(1, tuning.RESIDENT_THREADS // rows.parameter_grads // (tile.warps * WARP))
    # For each column, a row moves three elements. A float32 partial sum is written, and read again.
    row_bytes, partial_bytes = 3 * rows.element.itemsize, 2 * 4 * rows.parameter_grads

    def cost(group: int) -> int:
        waves = ceil_div(rows.count, group * programs * tile.height)
        return waves * (group * row_bytes + partial_bytes)

    return min((1 << level for level in range(norms.MAX_GROUP_ROWS.value.bit_length())), key=cost)


def _flags(problem: RowsProblem, streamed: bool) -> int:
    """Returns a kernel's FLAGS, which passes.py explains."""
    rows = problem.rows
    flags = [
        (passes.STREAMED, streamed),
        (passes.HAS_GRAD, rows.reads_grad),
        (passes.HAS_WEIGHT, problem.has_weight),
        (passes.HAS_BIAS, problem.has_bias),
        (passes.HAS_PARAMETER_GRADS, rows.parameter_grads > 0),
        (passes.TAKES_MAX, rows.takes_max),
        (passes.MISALIGNED, not problem.aligned),
        (passes.BY_CHANNEL, rows.formula is Formula.GROUP_NORM),
    ]
    return sum(flag.value for flag, is_set in flags if is_set)


def _pointers(dtypes: Sequence[torch.dtype], aligned: bool) -> tuple[Pointer, ...]:
    return tuple(Pointer(dtype, VECTOR_BYTES if aligned else dtype.itemsize) for dtype in dtypes)


def _elements_per_load(rows: Rows, aligned: bool) -> int:
    return VECTOR_BYTES // rows.element.itemsize if aligned else 1


def plan_launch(problem: RowsProblem, architecture: int) -> tuple[Launch, int]:
    """Returns the launch of `row_kernel`, and the rows in each of its groups."""
    rows, wide = problem.rows, widened(problem.rows.element)
    tile = _choose_tile(rows, rows.length)
    dtypes = rows.element, rows.element, wide, rows.weight, rows.bias, torch.int64, rows.result, wide
    constants = (
        ("FORMULA", rows.formula.name),
        ("BACKWARD", rows.backward),
        ("FLAGS", _flags(problem, streamed=rows.length > tile.width)),
        ("HEIGHT", tile.height),
        ("WIDTH", tile.width),
        ("VECTOR", _elements_per_load(rows, problem.aligned)),
        ("PDL", has_pdl(architecture)),
    )
    registers = None
    if rows.parameter_grads:
        available = min(_MULTIPROCESSOR_REGISTERS // (tile.warps * WARP), _MAX_THREAD_REGISTERS)
        registers = min(tuning.REGISTERS_PER_PARAMETER * rows.parameter_grads, available)
    asserts = rows.formula is Formula.CROSS_ENTROPY
    variant = Variant(
        row_kernel, _pointers(dtypes, problem.aligned), constants, tile.warps, asserts, registers
    )
    group = _choose_group(rows, tile)
    sizes = rows.count, rows.length, rows.input_stride, rows.grad_stride
    options = double_bits(rows.eps_or_divisor), rows.ignore_index, group, rows.groups, rows.channels
    return Launch(variant, ceil_div(rows.count, tile.height * group), sizes + options, architecture), group


def plan_fold(dtype: torch.dtype, chunks: int, width: int, architecture: int) -> Launch:
    """Returns the launch that adds the chunks' totals of a norm's parameter gradients."""
    constants = ("WIDTH", WARP), ("LOADS", tuning.PARAMETER_FOLD_LOADS), ("PDL", has_pdl(architecture))
    variant = Variant(norms.fold_kernel, _pointers([dtype, dtype], aligned=False), constants, warps=1)
    return Launch(variant, ceil_div(width, WARP), (chunks, width), architecture)


def plan_channel_sums(problem: RowsProblem, architecture: int) -> Launch:
    """Returns the launch that sums a group norm's parameter gradients over each channel of each sample."""
    rows, wide = problem.rows, widened(problem.rows.element)
    count, length = rows.count * rows.channels, rows.length // rows.channels
    aligned = problem.aligned and length * rows.element.itemsize % VECTOR_BYTES == 0
    tile = _choose_tile(rows, length)
    # The kernel takes each channel as the row of a layer norm with no weight.
    as_layer_norm = rows._replace(formula=Formula.LAYER_NORM)
    channels = problem._replace(rows=as_layer_norm, aligned=aligned, has_weight=False)
    constants = (
        ("FLAGS", _flags(channels, streamed=length > tile.width)),
        ("HEIGHT", tile.height),
        ("WIDTH", tile.width),
        ("VECTOR", _elements_per_load(rows, aligned)),
        ("PDL", has_pdl(architecture)),
    )
    pointers = _pointers([rows.element, rows.element, wide, wide], aligned)
    integers = count, length, rows.input_stride, rows.grad_stride, rows.groups, rows.channels
    variant = Variant(norms.channel_kernel, pointers, constants, tile.warps)
    return Launch(variant, ceil_div(count, tile.height), integers, architecture)


def plan_long_variances(problem: RowsProblem, architecture: int) -> Program:
    """Gives each chunk of a row to a Triton program. The row is read for its mean, then for its squares."""
    rows, wide, builder = problem.rows, widened(problem.rows.element), ProgramBuilder(problem.device)
    chunks, width = ceil_div(rows.length, CHUNK), rows.count * variances.SCALES.value
    partials = builder.temporary([chunks, width], wide)
    sums, sums_of_squares = builder.temporary([width], wide), builder.temporary([width], wide)
    pointers = _pointers([rows.element, wide, rows.result, wide, wide, wide], problem.aligned)

    def add_stage(stage: int, programs_per_row: int) -> None:
        constants = (
            ("STAGE", stage),
            ("FORMULA", rows.formula.name),
            ("BACKWARD", rows.backward),
            ("FLAGS", _flags(problem, streamed=False)),
            ("VECTOR", _elements_per_load(rows, problem.aligned)),
            ("PDL", has_pdl(architecture)),
        )
        variant = Variant(variances.chunk_kernel, pointers, constants, _choose_tile(rows, CHUNK).warps)
        integers = rows.count, rows.length, rows.input_stride, double_bits(rows.eps_or_divisor)
        launch = Launch(variant, rows.count * programs_per_row, integers, architecture)
        builder.add_step(launch, "input", "row_grad", "out", partials, sums, sums_of_squares)

    constants = ("LANES", WARP), ("LOADS", tuning.VARIANCE_FOLD_LOADS), ("PDL", has_pdl(architecture))
    variant = Variant(variances.fold_chunks_kernel, _pointers([wide, wide], False), constants, 1, stages=1)
    fold = Launch(variant, width, (chunks, width), architecture)
    add_stage(variances.MEANS.value, chunks)
    builder.add_step(fold, partials, sums)
    if not (rows.backward and rows.formula is Formula.VAR):  # That gradient needs only the mean.
        add_stage(variances.SQUARES.value, chunks)
        builder.add_step(fold, partials, sums_of_squares)
    add_stage(variances.RESULTS.value, chunks if rows.backward else 1)
    return builder.build("in chunks")


def plan(problem: RowsProblem) -> Program:
    rows, architecture = problem.rows, architecture_of(problem.device)
    if rows.reduction:
        return plan_total_loss("triton", plan, problem)
    if rows.are_few_long_variances:
        return plan_long_variances(problem, architecture)
    launch, group = plan_launch(problem, architecture)
    name = "fused (streamed)" if rows.length > CHUNK else "fused"
    if not rows.parameter_grads:
        return Program.of_one_step(name, launch, *BUFFERS)
    if rows.formula is not Formula.GROUP_NORM:
        fold = plan_fold(widened(rows.element), *chunks_of(rows), architecture)
        return plan_in_groups("triton", problem, name, launch, group, fold)

    # For a group norm, `row_kernel` leaves each row's three statistics to a second kernel.
    builder = ProgramBuilder(problem.device)
    statistics = builder.temporary([rows.count, 3], widened(rows.element))
    by_sample = sample_grads(builder, rows)
    builder.add_step(launch, *kernel_arguments(parameter_grads=statistics))
    builder.add_step(plan_channel_sums(problem, architecture), "input", "grad", statistics, by_sample)
    sum_into_parameter_grads(builder, "triton", by_sample)
    return builder.build(name)
