"""The row operators in Triton: chooses the tile and the launch."""

from __future__ import annotations

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import WARP, has_pdl
from torch_reduce_ops._backends.triton import architecture_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant, float_bits
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import Rows, RowsProblem
from ..subtrees import choose_group, chunks_of, summing_subtrees
from . import norms, passes
from .kernel import row_kernel

_REGISTERS = 1 << 16  # Of a multiprocessor.


def plan_launch(problem: RowsProblem, architecture: int) -> tuple[Launch, int]:
    """And the rows in a group."""
    rows, places, wide = problem.rows, problem.rows.places, torch.float32
    width = min(max(next_power_of_two(rows.length), tuning.NARROWEST_ROW_TILE), CHUNK)
    both = rows.parameter_grads == 2
    height = max(1, (tuning.LAYER_NORM_TILE_ELEMENTS if both else tuning.ROW_TILE_ELEMENTS) // width)
    per_thread = tuning.ROW_THREAD_ELEMENTS // rows.operands
    if rows.takes_max and rows.one_result_each and rows.length <= width:
        per_thread *= 2  # `exp` leaves few instructions for a thread's own overhead.
    dtypes = rows.element, rows.element, wide, rows.weight, rows.bias, torch.int64, rows.result, wide
    pointers = tuple(Pointer(each, VECTOR_BYTES if problem.aligned else each.itemsize) for each in dtypes)
    flags = [
        (passes.STREAMED, rows.length > width),
        (passes.HAS_GRAD, places.grad >= 0),
        (passes.HAS_WEIGHT, places.weight >= 0),
        (passes.HAS_BIAS, places.bias >= 0),
        (passes.HAS_PARAMETER_GRADS, places.parameter_grads >= 0),
        (passes.TAKES_MAX, rows.takes_max),
        (passes.MISALIGNED, not problem.aligned),
    ]
    constants = (
        ("FORMULA", rows.formula.name),
        ("BACKWARD", rows.backward),
        ("FLAGS", sum(flag.value for flag, is_set in flags if is_set)),
        ("HEIGHT", height),
        ("WIDTH", width),
        ("VECTOR", VECTOR_BYTES // rows.element.itemsize if problem.aligned else 1),
        ("PDL", has_pdl(architecture)),
    )
    warps = max(1, height * width // per_thread // WARP)
    registers = min(tuning.GROUP_REGISTERS * rows.parameter_grads, _REGISTERS // (warps * WARP), 255) or None
    variant = Variant(row_kernel, pointers, constants, warps, places.target >= 0, registers)
    largest = 1 if rows.length > width else norms.LARGEST_GROUP.value
    group = choose_group(rows, largest, max(1, tuning.GROUP_THREADS // (1 + both) // (warps * WARP)) * height)
    constant_bits = float_bits(rows.constant)
    integers = rows.count, rows.length, rows.input_stride, rows.grad_stride, constant_bits, rows.ignore_index
    return Launch(variant, ceil_div(rows.count, height * group), (*integers, group), architecture), group


def plan_fold(rows: Rows, architecture: int) -> Launch:
    chunks, width = chunks_of(rows)
    constants = ("WIDTH", WARP), ("PDL", has_pdl(architecture))
    variant = Variant(norms.fold_kernel, (Pointer(torch.float32, 4),) * 2, constants, warps=1)
    return Launch(variant, ceil_div(width, WARP), (chunks, width), architecture)


def plan(problem: RowsProblem) -> Kernel:
    rows, architecture = problem.rows, architecture_of(problem.device)
    launch, group = plan_launch(problem, architecture)
    name = "fused (streamed)" if rows.length > CHUNK else "fused"
    kernel = Kernel(name, lambda *tensors: launch(*rows.places.find(tensors)))
    if not rows.parameter_grads:
        return kernel
    return summing_subtrees("triton", kernel, rows, group, plan_fold(rows, architecture))
