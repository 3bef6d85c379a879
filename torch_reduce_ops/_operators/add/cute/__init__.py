"""`add` in the CuTe DSL: chooses the kernel and the launch."""

from __future__ import annotations

from math import prod

from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cute import lazily_bound, tuning
from torch_reduce_ops._backends.cute.launch import Launch, LaunchConfig, Plan, SignedDivisor
from torch_reduce_ops._backends.gpu import MAX_THREADS
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div
from torch_reduce_ops._core.torch_private.eager import current_cuda_stream

from ..problem import ADD_RANK, AddProblem
from .variants import AddArguments, AddTiles, AddUnits


def _arguments(problem: AddProblem, extents: list[int]) -> AddArguments:
    return AddArguments(prod(extents), tuple(SignedDivisor.of(max(n, 1)) for n in extents), *problem.geometry)


def _tiles(problem: AddProblem) -> Plan:
    g, size = problem.geometry, problem.dtype.itemsize
    width = VECTOR_BYTES // size
    steps = (*g.sizes[:2], *g.left_strides[1:], *g.out_strides[1:], g.right_strides[0], *g.right_strides[2:])
    dense = g.left_strides[0] == g.out_strides[0] == g.right_strides[1] == 1
    if not dense or any(problem.misalignments) or any(step % width for step in steps):
        width = 1
    side = tuning.ADD_TILE * (2 if width > 1 and size <= 2 else 1)
    arguments = _arguments(problem, [ceil_div(n, side) for n in g.sizes[:2]] + list(g.sizes[2:]))
    config = LaunchConfig(arguments.count, MAX_THREADS, shared_bytes=side * side * size)
    name = "vector_tiles" if width > 1 else "tiles"
    return Plan(
        name,
        [
            Launch(
                f"{__name__}.kernels:add_tiles",
                tuning.WIDE_REGISTERS,
                AddTiles(problem.dtype, width, side),
                config,
                arguments,
            )
        ],
    )


def _units(problem: AddProblem) -> Plan:
    g, packed = problem.geometry, problem.in_vectors
    width = VECTOR_BYTES // problem.dtype.itemsize if packed else 1
    if g.flat:
        units = tuning.ADD_VECTORS_PER_THREAD if packed else tuning.ADD_SCALARS_PER_THREAD
    else:
        units = tuning.ADD_STRIDED_VECTORS if packed else tuning.ADD_STRIDED_SCALARS
    broadcast = packed and g.left_strides[0] == 0, packed and g.right_strides[0] == 0
    rank = 1 if g.flat else 2 if g.rank <= 2 else ADD_RANK
    variant = AddUnits(problem.dtype, width, units, rank, g.flat, broadcast)
    arguments = _arguments(problem, [g.sizes[0] // width, *g.sizes[1:]])
    config = LaunchConfig(max(1, ceil_div(arguments.count, tuning.ADD_THREADS * units)), tuning.ADD_THREADS)
    name = ("flat_" if g.flat else "") + ("vectors" if packed else "scalars")
    return Plan(name, [Launch(f"{__name__}.kernels:add_units", tuning.REGISTERS, variant, config, arguments)])


def plan_launches(problem: AddProblem) -> Plan:
    return _tiles(problem) if problem.geometry.transposed and not problem.in_vectors else _units(problem)


def plan(problem: AddProblem) -> Kernel:
    planned = plan_launches(problem)
    launches, index = lazily_bound(planned, problem.device), problem.device.index

    def run(left: Tensor, right: Tensor, out: Tensor) -> None:
        launches()[0](left.data_ptr(), right.data_ptr(), out.data_ptr(), current_cuda_stream(index))

    return Kernel(planned.name, run)
