"""Plans the strided CUDA kernel, which reduces a view with any strides without copying it.

It loads one element at a time, so the kernels for particular layouts (the *families*) are usually faster. A
*fold* is a second launch, which combines the partial totals of rows that several blocks have shared. The
launches are planned in C++ (csrc/cuda/reduce/strided_plan.h), so this module only passes on the view.
"""

from __future__ import annotations

from torch_reduce_ops._backends import ViewLaunchers
from torch_reduce_ops._backends.cuda import compiled_for, cuda_launch
from torch_reduce_ops._backends.cuda.launch import pdl_for
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._backends.native import view_launchers
from torch_reduce_ops._core.program import SCRATCH, Program, Step

from ..problem import ReduceProblem, ViewProblem, view_of
from ..stages import SCRATCH_BYTES
from . import tuning
from .params import ReduceKernel, StridedParams

# This kernel is faster than a family followed by a fold, for inputs of up to this many bytes per
# multiprocessor.
_FASTER_UP_TO_BYTES = {
    ReduceKernel.COLUMNS: tuning.STRIDED_ALIGNED_BYTES,
    ReduceKernel.COLUMNS_SCALAR: tuning.STRIDED_SCALAR_BYTES,
}


def _params(problem: ViewProblem) -> StridedParams:
    gpu = compiled_for(problem.device)
    return StridedParams(problem.view, problem.recipe, gpu.multiprocessors, pdl_for(gpu))


def launchers(problem: ViewProblem) -> ViewLaunchers:
    """Returns the general kernel with which the C++ runtime takes a shape that has not been planned."""
    return view_launchers("cuda", _params(problem))


def scratch_bytes(problem: ViewProblem) -> int:
    """Returns the scratch memory that a view needs, or a negative number if the kernel cannot take it."""
    return cuda_launch("measure_view", _params(problem), problem.device).measure()[0]


def can_run(problem: ViewProblem) -> bool:
    """Returns whether the kernel can reduce the view, within the scratch memory that a call may use."""
    return 0 <= scratch_bytes(problem) <= SCRATCH_BYTES


def as_view(problem: ReduceProblem) -> ViewProblem | None:
    """Returns the same problem as a view, or None if this kernel cannot take it."""
    geometry = problem.geometry
    sizes = geometry.outer, geometry.inner, geometry.runs, geometry.run_length
    strides = geometry.outer_stride, geometry.inner_stride, geometry.run_stride, geometry.reduce_stride
    view = view_of(sizes, strides, dims=[2, 3])
    same = view and ViewProblem(problem.device, problem.recipe, view)
    return same if same and geometry.has_dense_results and can_run(same) else None


def in_place_of(family: ReduceKernel, problem: ReduceProblem, gpu: DeviceInfo) -> ViewProblem | None:
    """Returns the same problem as a view, if this kernel is faster on it than that family and a fold."""
    most_bytes = _FASTER_UP_TO_BYTES.get(family, 0) * gpu.multiprocessors
    return as_view(problem) if problem.input_bytes <= most_bytes and problem.suits_single_loads else None


def plan(problem: ViewProblem) -> Program:
    """Returns a program of one step, over the buffers "input" and "out". `out` must be contiguous."""
    partial_bytes = scratch_bytes(problem)
    launch = cuda_launch("reduce_view", _params(problem), problem.device)
    step = Step(launch, ("input", "out", SCRATCH if partial_bytes else None))
    return Program("strided + fold" if partial_bytes else "strided", [step], partial_bytes)
