"""The strided kernel, which reads any view in place. csrc/cuda/reduce/strided_plan.h plans it."""

from __future__ import annotations

import ctypes

from torch_reduce_ops._backends import ViewLaunchers
from torch_reduce_ops._backends.cuda import compiled_for, tuning
from torch_reduce_ops._backends.cuda.launch import Pdl
from torch_reduce_ops._backends.gpu import DeviceInfo, has_pdl
from torch_reduce_ops._backends.native import NativeLaunch, library, pack, view_launchers
from torch_reduce_ops._core.program import SCRATCH, Program, Step

from ..problem import ReduceProblem, ViewProblem, view_of
from ..stages import SCRATCH_BYTES
from .params import ReduceKernel, StridedParams

_FASTER_UP_TO = {
    ReduceKernel.COLUMNS: tuning.STRIDED_ALIGNED_BYTES,
    ReduceKernel.COLUMNS_SCALAR: tuning.STRIDED_SCALAR_BYTES,
}


def launchers(problem: ViewProblem) -> ViewLaunchers:
    gpu = compiled_for(problem.device)
    params = StridedParams(
        problem.view,
        problem.recipe,
        gpu.multiprocessors,
        Pdl.WAIT if has_pdl(gpu.architecture) else Pdl.OFF,
        tuning.CONCURRENT_FOLD_ROWS,
        tuning.CONCURRENT_FOLD_CHUNKS,
    )
    return view_launchers(library("cuda"), pack(params))


def scratch_bytes(found: ViewLaunchers) -> int:
    """Negative if the kernel cannot take the view."""
    answer = ctypes.c_int64()
    library("cuda").launch(found.params, found.measure, 0, ctypes.addressof(answer))
    return answer.value


def takes(problem: ViewProblem) -> bool:
    return 0 <= scratch_bytes(launchers(problem)) <= SCRATCH_BYTES


def in_place_of(family: ReduceKernel, problem: ReduceProblem, gpu: DeviceInfo) -> ViewProblem | None:
    """The same problem as a view, where this kernel is faster than that family and a fold."""
    g, most_bytes = problem.geometry, _FASTER_UP_TO.get(family, 0) * gpu.multiprocessors
    if problem.input_bytes > most_bytes or not (problem.suits_single_loads and g.has_dense_results):
        return None
    view = view_of((g.outer, g.inner, g.length), (g.outer_stride, g.inner_stride, g.reduce_stride), [2])
    found = view and ViewProblem(problem.device, problem.recipe, view)
    return found if found and takes(found) else None


def plan(problem: ViewProblem) -> Program:
    found = launchers(problem)
    scratch = scratch_bytes(found)
    name = "strided + fold" if scratch else "strided"
    launch = NativeLaunch(library("cuda"), "reduce_view", found.params, problem.device.index)
    return Program(name, [Step(launch, ("input", "out", SCRATCH if scratch else None))], scratch)
