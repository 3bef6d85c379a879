"""The row operators in Triton: chooses the tile and the launch."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import WARP, has_pdl
from torch_reduce_ops._backends.triton import architecture_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant, double_bits
from torch_reduce_ops._backends.triton.steps import Scratch, Step, kernel_of_steps
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import Formula, Rows, RowsProblem
from ..subtrees import choose_group, chunks_of, summing_samples, summing_subtrees
from . import norms, passes, variances
from .kernel import row_kernel

_REGISTERS = 1 << 16  # Of a multiprocessor.


def _flags(rows: Rows, streamed: bool, aligned: bool) -> int:
    flags = [
        (passes.STREAMED, streamed),
        (passes.HAS_GRAD, rows.places.grad >= 0),
        (passes.HAS_WEIGHT, rows.places.weight >= 0),
        (passes.HAS_BIAS, rows.places.bias >= 0),
        (passes.HAS_PARAMETER_GRADS, rows.places.parameter_grads >= 0),
        (passes.TAKES_MAX, rows.takes_max),
        (passes.MISALIGNED, not aligned),
        (passes.BY_CHANNEL, rows.formula is Formula.GROUP_NORM),
    ]
    return sum(flag.value for flag, is_set in flags if is_set)


def _pointers(dtypes: Sequence[torch.dtype], aligned: bool) -> tuple[Pointer, ...]:
    return tuple(Pointer(each, VECTOR_BYTES if aligned else each.itemsize) for each in dtypes)


def _vector(rows: Rows, aligned: bool) -> int:
    return VECTOR_BYTES // rows.element.itemsize if aligned else 1


def _tile(rows: Rows, length: int) -> tuple[int, int, int]:
    """The height and width of a program's tile over rows of this length, and its warps."""
    width = min(max(next_power_of_two(length), tuning.NARROWEST_ROW_TILE), CHUNK)
    elements = tuning.LAYER_NORM_TILE_ELEMENTS if rows.parameter_grads == 2 else tuning.ROW_TILE_ELEMENTS
    height = max(1, elements // width)
    per_thread = tuning.ROW_THREAD_ELEMENTS // rows.operands
    if rows.element == torch.float64:
        per_thread //= 2
    elif rows.takes_max and rows.one_result_each and length <= width:
        per_thread *= 2  # `exp` leaves few instructions for a thread's own overhead.
    return height, width, max(1, height * width // per_thread // WARP)


def plan_launch(problem: RowsProblem, architecture: int) -> tuple[Launch, int]:
    """And the rows in a group."""
    rows, wide = problem.rows, widened(problem.rows.element)
    height, width, warps = _tile(rows, rows.length)
    dtypes = rows.element, rows.element, wide, rows.weight, rows.bias, torch.int64, rows.result, wide
    constants = (
        ("FORMULA", rows.formula.name),
        ("BACKWARD", rows.backward),
        ("FLAGS", _flags(rows, rows.length > width, problem.aligned)),
        ("HEIGHT", height),
        ("WIDTH", width),
        ("VECTOR", _vector(rows, problem.aligned)),
        ("PDL", has_pdl(architecture)),
    )
    registers = min(tuning.GROUP_REGISTERS * rows.parameter_grads, _REGISTERS // (warps * WARP), 255) or None
    pointers = _pointers(dtypes, problem.aligned)
    variant = Variant(row_kernel, pointers, constants, warps, rows.places.target >= 0, registers)
    largest = 1 if rows.length > width or rows.formula is Formula.GROUP_NORM else norms.LARGEST_GROUP.value
    threads = tuning.GROUP_THREADS // max(rows.parameter_grads, 1)
    group = choose_group(rows, largest, max(1, threads // (warps * WARP)) * height)
    sizes = rows.count, rows.length, rows.input_stride, rows.grad_stride
    integers = *sizes, double_bits(rows.constant), rows.ignore_index, group, rows.groups, rows.channels
    return Launch(variant, ceil_div(rows.count, height * group), integers, architecture), group


def plan_fold(dtype: torch.dtype, chunks: int, width: int, architecture: int) -> Launch:
    constants = ("WIDTH", WARP), ("LOADS", tuning.ROW_FOLD_LOADS), ("PDL", has_pdl(architecture))
    variant = Variant(norms.fold_kernel, _pointers([dtype, dtype], False), constants, warps=1)
    return Launch(variant, ceil_div(width, WARP), (chunks, width), architecture)


def plan_channel_sums(problem: RowsProblem, architecture: int) -> Launch:
    rows, wide = problem.rows, widened(problem.rows.element)
    count, length = rows.count * rows.channels, rows.length // rows.channels
    aligned = problem.aligned and length % _vector(rows, True) == 0
    height, width, warps = _tile(rows, length)
    unweighted = rows._replace(formula=Formula.LAYER_NORM, places=rows.places._replace(weight=-1))
    constants = (
        ("FLAGS", _flags(unweighted, length > width, aligned)),
        ("HEIGHT", height),
        ("WIDTH", width),
        ("VECTOR", _vector(rows, aligned)),
        ("PDL", has_pdl(architecture)),
    )
    pointers = _pointers([rows.element, rows.element, wide, wide], aligned)
    integers = count, length, rows.input_stride, rows.grad_stride, rows.groups, rows.channels
    variant = Variant(norms.channel_kernel, pointers, constants, warps)
    return Launch(variant, ceil_div(count, height), integers, architecture)


def plan_long_variances(problem: RowsProblem, architecture: int) -> tuple[list[Step], list[Scratch]]:
    """Each row is shared among many programs, and read once for its mean and once for its squares."""
    rows, wide = problem.rows, widened(problem.rows.element)
    chunks, width = ceil_div(rows.length, CHUNK), rows.count * variances.SCALES.value
    partials, sums, sums_of_squares = range(_tensor_count(rows), _tensor_count(rows) + 3)
    places = rows.places.input, rows.places.row_grad, rows.places.out, partials, sums, sums_of_squares
    pointers = _pointers([rows.element, wide, rows.result, wide, wide, wide], problem.aligned)

    def stage(number: int, programs: int) -> Step:
        constants = (
            ("STAGE", number),
            ("FORMULA", rows.formula.name),
            ("BACKWARD", rows.backward),
            ("FLAGS", _flags(rows, False, problem.aligned)),
            ("VECTOR", _vector(rows, problem.aligned)),
            ("PDL", has_pdl(architecture)),
        )
        variant = Variant(variances.chunk_kernel, pointers, constants, _tile(rows, CHUNK)[2])
        integers = rows.count, rows.length, rows.input_stride, double_bits(rows.constant)
        return Step(Launch(variant, programs, integers, architecture), places)

    constants = ("LANES", WARP), ("LOADS", tuning.VARIANCE_FOLD_LOADS), ("PDL", has_pdl(architecture))
    folding = Variant(variances.fold_chunks_kernel, _pointers([wide, wide], False), constants, 1, stages=1)
    fold = Launch(folding, width, (chunks, width), architecture)
    steps = [stage(variances.MEANS.value, rows.count * chunks), Step(fold, (partials, sums))]
    if not (rows.backward and rows.formula is Formula.VAR):
        steps += stage(variances.SQUARES.value, rows.count * chunks), Step(fold, (partials, sums_of_squares))
    steps.append(stage(variances.RESULTS.value, rows.count * chunks if rows.backward else rows.count))
    return steps, [Scratch(wide, chunks * width), Scratch(wide, width), Scratch(wide, width)]


def _tensor_count(rows: Rows) -> int:
    """Of a kernel's inputs and results. A backward always has a result for the parameters' gradients."""
    return rows.places.out + 1 + rows.backward


def plan(problem: RowsProblem) -> Kernel:
    device, rows, architecture = problem.device, problem.rows, architecture_of(problem.device)
    places, tensors, wide = rows.places, _tensor_count(rows), widened(rows.element)
    if rows.are_few_long_variances:
        return kernel_of_steps("in chunks", device, tensors, *plan_long_variances(problem, architecture))
    launch, group = plan_launch(problem, architecture)
    name = "fused (streamed)" if rows.length > CHUNK else "fused"
    if rows.parameter_grads and rows.formula is Formula.GROUP_NORM:
        statistics = tensors  # The place of the scratch memory.
        steps = [
            Step(launch, places._replace(parameter_grads=statistics)),
            Step(
                plan_channel_sums(problem, architecture),
                (places.input, places.grad, statistics, places.parameter_grads),
            ),
        ]
        kernel = kernel_of_steps(name, device, tensors, steps, [Scratch(wide, 3 * rows.count)])
        return summing_samples("triton", kernel, rows)
    kernel = kernel_of_steps(name, device, tensors, [Step(launch, places)])
    if not rows.parameter_grads:
        return kernel
    return summing_subtrees("triton", kernel, rows, group, plan_fold(wide, *chunks_of(rows), architecture))
