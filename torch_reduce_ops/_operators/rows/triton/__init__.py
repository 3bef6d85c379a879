"""The row operators in Triton: chooses the tile and the launch."""

from __future__ import annotations

import ctypes

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import WARP, has_pdl
from torch_reduce_ops._backends.triton import architecture_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import RowsProblem
from . import passes
from .kernel import row_kernel


def plan_launch(problem: RowsProblem, architecture: int) -> Launch:
    rows, places, wide = problem.rows, problem.rows.places, torch.float32
    width = min(max(next_power_of_two(rows.length), tuning.NARROWEST_ROW_TILE), CHUNK)
    height = max(1, tuning.ROW_TILE_ELEMENTS // width)
    per_thread = tuning.ROW_THREAD_ELEMENTS // (2 if places.grad >= 0 else 1)
    dtypes = rows.element, rows.element, wide, rows.weight, rows.bias, torch.int64, rows.result, wide
    pointers = tuple(Pointer(each, VECTOR_BYTES if problem.aligned else each.itemsize) for each in dtypes)
    flags = [
        (passes.STREAMED, rows.length > width),
        (passes.HAS_GRAD, places.grad >= 0),
        (passes.HAS_WEIGHT, places.weight >= 0),
        (passes.HAS_BIAS, places.bias >= 0),
        (passes.HAS_WEIGHT_TERMS, places.weight_terms >= 0),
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
    variant = Variant(row_kernel, pointers, constants, warps, asserts=places.target >= 0)
    constant_bits = ctypes.c_int32.from_buffer(ctypes.c_float(rows.constant)).value
    integers = rows.count, rows.length, rows.input_stride, rows.grad_stride, constant_bits, rows.ignore_index
    return Launch(variant, ceil_div(rows.count, height), integers, architecture)


def plan(problem: RowsProblem) -> Kernel:
    launch, find = plan_launch(problem, architecture_of(problem.device)), problem.rows.places.find
    name = "fused (streamed)" if problem.rows.length > CHUNK else "fused"
    return Kernel(name, lambda *tensors: launch(*find(tensors)))
