"""The `triton` backend of the row operators: chooses a tile, and lists the launches.

One launch of `row_kernel` (kernel.py) is enough, except for the gradients of a norm's parameters, a total
loss, and the variances of a few very long rows.

A row is a set of elements that are reduced together, and a formula is the operator that is applied to each
row, such as softmax. A problem describes one such piece of work.

Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary tree, and the
chunks' totals are added from left to right. A subtree is an aligned power of two of a chunk's elements, or
their sum. A fold is a kernel that adds up chunks' totals.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torch_reduce_ops._backends.gpu import WARP, has_pdl
from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._backends.triton.builder import TritonBuilder, pointer
from torch_reduce_ops._backends.triton.launch import double_bits
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import Program
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import Formula, Rows, RowsProblem
from ..subtrees import reserve_subtrees, sum_subtrees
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
    """Returns how many rows make each partial sum of a norm's parameter gradients, which is a power of two.

    The GPU runs the groups in waves, each of as many blocks as fit on it at once. The best size has the
    least product of the number of waves and the bytes that one group moves.
    """
    if rows.length > tile.width:
        return 1
    programs = max(1, tuning.RESIDENT_THREADS // rows.parameter_grads // (tile.warps * WARP))
    # Per column, a row reads its input and its gradient, and writes one result. A float32 partial sum is
    # written once and read once.
    row_bytes, partial_bytes = 3 * rows.element.itemsize, 2 * 4 * rows.parameter_grads

    def cost(group: int) -> int:
        waves = ceil_div(rows.count, group * programs * tile.height)
        return waves * (group * row_bytes + partial_bytes)

    return min((1 << level for level in range(norms.MAX_GROUP_ROWS.value.bit_length())), key=cost)


def _flags(problem: RowsProblem, streamed: bool) -> int:
    """Returns a kernel's FLAGS, whose bits passes.py defines. `streamed` says that a row exceeds one tile."""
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


def _arguments(builder: TritonBuilder, problem: RowsProblem, tile: _Tile, **temporaries: Operand) -> Any:
    """Returns the arguments of `builder.launch` that the kernels share, with `temporaries` as pointers."""
    rows, alignment = problem.rows, VECTOR_BYTES if problem.aligned else None
    return {
        **rows._asdict(),
        **{name: pointer(name, dtype, alignment) for name, dtype in rows.dtypes.items()},
        **{name: pointer(tensor, tensor.dtype, alignment) for name, tensor in temporaries.items()},
        "warps": tile.warps,
        "FORMULA": rows.formula.name,
        "BACKWARD": rows.backward,
        "FLAGS": _flags(problem, streamed=rows.length > tile.width),
        "HEIGHT": tile.height,
        "WIDTH": tile.width,
        "VECTOR": VECTOR_BYTES // rows.element.itemsize if problem.aligned else 1,
        "PDL": has_pdl(builder.gpu.architecture),
    }


def _add_row_kernel(
    builder: TritonBuilder, problem: RowsProblem, tile: _Tile, group: int = 1, **temporaries: Operand
) -> None:
    rows = problem.rows
    available = min(_MULTIPROCESSOR_REGISTERS // (tile.warps * WARP), _MAX_THREAD_REGISTERS)
    builder.launch(
        row_kernel,
        ceil_div(rows.count, tile.height * group),
        asserts=rows.formula is Formula.CROSS_ENTROPY,
        most_registers=min(tuning.REGISTERS_PER_PARAMETER * rows.parameter_grads, available) or None,
        eps_or_divisor_bits=double_bits(rows.eps_or_divisor),
        group_rows=group,
        **_arguments(builder, problem, tile, **temporaries),
    )


def _add_fold(
    builder: TritonBuilder, kernel: Any, programs: int, partials: Operand, sums: Operand | str, **options: Any
) -> None:
    """Adds a launch that sums the (chunks, width) `partials` from top to bottom. Each block is a warp."""
    (chunks, width), pdl = partials.shape, has_pdl(builder.gpu.architecture)
    pointers: Any = {"partials": pointer(partials, partials.dtype), "sums": pointer(sums, partials.dtype)}
    builder.launch(
        kernel, programs, 1, chunks=chunks, width=width, LANES=WARP, PDL=pdl, **pointers, **options
    )


def _add_group_norm_backward(builder: TritonBuilder, problem: RowsProblem, tile: _Tile) -> None:
    """Adds a group norm's backward pass with its parameters' gradients.

    `row_kernel` writes the input's gradient, and saves each row's pivot, shifted mean and inverse standard
    deviation. From those, a second kernel sums each channel of each sample. The last step sums the samples.
    """
    rows = problem.rows
    statistics = builder.temporary([rows.count, 3], widened(rows.element))
    by_sample = reserve_subtrees(builder, rows)
    _add_row_kernel(builder, problem, tile, parameter_grads=statistics)

    # The second kernel takes each channel as the row of a layer norm with no weight.
    count, length = rows.count * rows.channels, rows.length // rows.channels
    aligned = problem.aligned and length * rows.element.itemsize % VECTOR_BYTES == 0
    as_layer_norm = rows._replace(formula=Formula.LAYER_NORM, count=count, length=length)
    channels = problem._replace(rows=as_layer_norm, aligned=aligned, has_weight=False)
    tile = _choose_tile(rows, length)
    arguments = _arguments(builder, channels, tile, all_statistics=statistics, by_sample=by_sample)
    builder.launch(norms.channel_kernel, ceil_div(count, tile.height), **arguments)
    sum_subtrees(builder, "triton", by_sample)


def _add_long_variances(builder: TritonBuilder, problem: RowsProblem) -> None:
    """Adds launches with one Triton program per chunk. Rows are read for their means, then their squares."""
    rows, wide, tile = problem.rows, widened(problem.rows.element), _choose_tile(problem.rows, CHUNK)
    chunks, width = ceil_div(rows.length, CHUNK), rows.count * variances.SCALES.value
    partials = builder.temporary([chunks, width], wide)
    sums, squares = builder.temporary([width], wide), builder.temporary([width], wide)
    arguments = _arguments(builder, problem, tile, partials=partials, sums=sums, sums_of_squares=squares)
    # Nothing is streamed, since a Triton program reads only one tile.
    arguments.update(FLAGS=_flags(problem, streamed=False), divisor_bits=double_bits(rows.eps_or_divisor))

    def add_sum(stage: int, totals: Operand) -> None:
        builder.launch(variances.chunk_kernel, rows.count * chunks, STAGE=stage, **arguments)
        loads = tuning.VARIANCE_FOLD_LOADS
        _add_fold(builder, variances.fold_chunks_kernel, width, partials, totals, stages=1, LOADS=loads)

    add_sum(variances.MEANS.value, sums)
    if not (rows.backward and rows.formula is Formula.VAR):  # That gradient needs only the mean.
        add_sum(variances.SQUARES.value, squares)
    programs = rows.count * chunks if rows.backward else rows.count
    builder.launch(variances.chunk_kernel, programs, STAGE=variances.RESULTS.value, **arguments)


def plan(problem: RowsProblem) -> Program:
    rows, builder = problem.rows, TritonBuilder(problem.device, target_of(problem.device))
    if rows.reduction:
        return plan_total_loss("triton", plan, problem)
    if rows.are_few_long_variances:
        _add_long_variances(builder, problem)
        return builder.build("in chunks")
    tile, name = _choose_tile(rows, rows.length), "fused (streamed)" if rows.length > CHUNK else "fused"
    if not rows.parameter_grads:
        _add_row_kernel(builder, problem, tile)
        return builder.build(name)
    if rows.formula is Formula.GROUP_NORM:
        _add_group_norm_backward(builder, problem, tile)
        return builder.build(name)

    group = _choose_group(rows, tile)
    subtrees = reserve_subtrees(builder, rows, group)
    _add_row_kernel(builder, problem, tile, group, parameter_grads=subtrees)
    if totals := sum_subtrees(builder, "triton", subtrees, group):
        programs, loads = ceil_div(totals.shape[1], WARP), tuning.PARAMETER_FOLD_LOADS
        _add_fold(builder, norms.fold_kernel, programs, totals, "parameter_grads", LOADS=loads)
    return builder.build(f"{name}, in groups of {group}")
