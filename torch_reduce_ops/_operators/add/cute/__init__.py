"""`add` in the CuTe DSL. This chooses one of the two kernels in kernels.py, and plans its launch."""

from __future__ import annotations

from math import prod

from torch_reduce_ops._backends.cute import Launches
from torch_reduce_ops._backends.cute.launch import Launch, LaunchConfig
from torch_reduce_ops._backends.gpu import MAX_THREADS, divisor
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div
from torch_reduce_ops._core.program import Program

from ..problem import ADD_RANK, AddProblem
from . import tuning
from .variants import AddArguments, AddTiles, AddUnits


def _arguments(problem: AddProblem, extents: list[int]) -> AddArguments:
    """Returns a kernel's run-time arguments. `extents` is the number of its units or tiles along each dim."""
    divisors = tuple(divisor(max(extent, 1)) for extent in extents)
    return AddArguments(prod(extents), divisors, *problem.geometry)


def _plan_tiles(problem: AddProblem) -> tuple[str, Launch]:
    """Returns the name and the launch of the kernel that transposes `right` in square tiles."""
    (sizes, left, right, out), element_size = problem.geometry, problem.dtype.itemsize
    width = VECTOR_BYTES // element_size
    contiguous = left[0] == out[0] == right[1] == 1
    other_steps = *sizes[:2], *left[1:], *out[1:], right[0], *right[2:]
    if not contiguous or any(problem.misalignments) or any(step % width for step in other_steps):
        width = 1
    side = tuning.TILE_SIDE_ELEMENTS * (2 if width > 1 and element_size <= 2 else 1)
    arguments = _arguments(problem, [ceil_div(sizes[0], side), ceil_div(sizes[1], side), *sizes[2:]])
    config = LaunchConfig(arguments.count, MAX_THREADS, shared_bytes=side * side * element_size)
    variant = AddTiles(problem.dtype, width, side)
    launch = Launch(f"{__name__}.kernels:add_tiles", tuning.TILE_REGISTERS, variant, config, arguments)
    return "vector_tiles" if width > 1 else "tiles", launch


def _plan_units(problem: AddProblem) -> tuple[str, Launch]:
    """Returns the name and the launch of the kernel whose threads each take a few vectors or elements."""
    geometry, in_vectors = problem.geometry, problem.in_vectors
    width = VECTOR_BYTES // problem.dtype.itemsize if in_vectors else 1
    name = "vectors" if in_vectors else "scalars"
    if geometry.flat:
        name, rank = f"flat_{name}", 1
        units = tuning.FLAT_VECTORS_PER_THREAD if in_vectors else tuning.FLAT_SCALARS_PER_THREAD
    else:
        rank = 2 if geometry.rank <= 2 else ADD_RANK
        units = tuning.STRIDED_VECTORS_PER_THREAD if in_vectors else tuning.STRIDED_SCALARS_PER_THREAD
    broadcast = in_vectors and geometry.left_strides[0] == 0, in_vectors and geometry.right_strides[0] == 0
    variant = AddUnits(problem.dtype, width, units, rank, geometry.flat, broadcast)
    arguments = _arguments(problem, [geometry.sizes[0] // width, *geometry.sizes[1:]])
    config = LaunchConfig(max(1, ceil_div(arguments.count, tuning.THREADS * units)), tuning.THREADS)
    return name, Launch(f"{__name__}.kernels:add_units", tuning.UNIT_REGISTERS, variant, config, arguments)


def plan(problem: AddProblem) -> Program:
    needs_tiles = problem.geometry.transposed and not problem.in_vectors
    name, launch = _plan_tiles(problem) if needs_tiles else _plan_units(problem)
    return Program.of_one_step(name, Launches(problem.device, [launch]), "left", "right", "out")
