"""Plans `sample` in Triton. It is one launch, in which each thread block takes one row."""

from __future__ import annotations

import torch

from torch_reduce_ops._backends.gpu import WARP
from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant, float_bits
from torch_reduce_ops._core.program import Program

from ..problem import SampleProblem
from .kernel import sample_kernel

# The noise keeps a multiprocessor busy, so a long row gets the largest block. That changes no draw.
_LONG_ROW, _WARPS_FOR_A_LONG_ROW, _WARPS = 4096, 32, 2


def plan(problem: SampleProblem) -> Program:
    warps = _WARPS_FOR_A_LONG_ROW if problem.width >= _LONG_ROW else _WARPS
    pointers = Pointer(problem.element, problem.element.itemsize), *[Pointer(torch.int64, 8)] * 3
    variant = Variant(sample_kernel, pointers, (("THREADS", warps * WARP),), warps, asserts=True, stages=1)
    strides = problem.row_stride, problem.seed_stride, problem.position_stride
    integers = problem.width, *strides, float_bits(problem.temperature)
    launch = Launch(variant, problem.rows, integers, target_of(problem.device).architecture)
    return Program.of_one_step("gumbel", launch, "logits", "seeds", "positions", "out")
