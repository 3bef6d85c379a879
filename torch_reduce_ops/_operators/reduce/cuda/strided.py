"""The strided kernel, which reduces any view in place, one element to a load.

Its launch is planned in C++ (csrc/cuda/reduce/strided_plan.h), so this module only passes it the view.
"""

from __future__ import annotations

import ctypes

from torch_reduce_ops._backends import ViewLaunchers
from torch_reduce_ops._backends.cuda import compiled_for
from torch_reduce_ops._backends.cuda.launch import pdl_for
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._backends.native import NativeLaunch, library, pack, view_launchers
from torch_reduce_ops._core.program import SCRATCH, Program, Step

from ..problem import ReduceProblem, ViewProblem, view_of
from ..stages import SCRATCH_BYTES
from . import tuning
from .params import ReduceKernel, StridedParams

# The input bytes, for each multiprocessor, up to which this kernel beats a family and its fold.
_FASTER_UP_TO_BYTES = {
    ReduceKernel.COLUMNS: tuning.STRIDED_ALIGNED_BYTES,
    ReduceKernel.COLUMNS_SCALAR: tuning.STRIDED_SCALAR_BYTES,
}


def launchers(problem: ViewProblem) -> ViewLaunchers:
    """Returns the C++ functions that measure and reduce a view, with their parameters for this one."""
    gpu = compiled_for(problem.device)
    params = StridedParams(problem.view, problem.recipe, gpu.multiprocessors, pdl_for(gpu))
    return view_launchers(library("cuda"), pack(params))


def scratch_bytes(view: ViewLaunchers) -> int:
    """Returns the scratch memory that a view needs, or a negative number if the kernel cannot take it."""
    answer = ctypes.c_int64()
    library("cuda").launch(view.params, view.measure, 0, ctypes.addressof(answer))
    return answer.value


def takes(problem: ViewProblem) -> bool:
    """Returns whether the kernel can reduce the view, within the scratch memory that a call may use."""
    return 0 <= scratch_bytes(launchers(problem)) <= SCRATCH_BYTES


def in_place_of(family: ReduceKernel, problem: ReduceProblem, gpu: DeviceInfo) -> ViewProblem | None:
    """Returns the same problem as a view, if this kernel is faster on it than that family and a fold."""
    geometry, most_bytes = problem.geometry, _FASTER_UP_TO_BYTES.get(family, 0) * gpu.multiprocessors
    if problem.input_bytes > most_bytes or not (problem.suits_single_loads and geometry.has_dense_results):
        return None
    strides = geometry.outer_stride, geometry.inner_stride, geometry.reduce_stride
    view = view_of((geometry.outer, geometry.inner, geometry.length), strides, dims=[2])
    as_view = view and ViewProblem(problem.device, problem.recipe, view)
    return as_view if as_view and takes(as_view) else None


def plan(problem: ViewProblem) -> Program:
    """Returns a program of one step, over the buffers "input" and "out". `out` must be contiguous."""
    view = launchers(problem)
    partial_bytes = scratch_bytes(view)
    launch = NativeLaunch(library("cuda"), "reduce_view", view.params, problem.device.index)
    step = Step(launch, ("input", "out", SCRATCH if partial_bytes else None))
    return Program("strided + fold" if partial_bytes else "strided", [step], partial_bytes)
