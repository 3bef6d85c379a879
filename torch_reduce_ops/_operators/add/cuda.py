"""Plans `add` on the `cuda` backend: chooses one of the kernels in csrc/cuda/add/add.cu, and its grid.

Each kernel divides the result into units. A unit is a 16-byte vector, a single element, or a square tile.

An add is *flat* if all three tensors are contiguous. The fields of AddGeometry list the fastest dim first.
"""

from __future__ import annotations

from enum import IntEnum
from math import prod
from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cuda import compiled_for, cuda_launch
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.gpu import MAX_THREADS, WARP, Divisor, divisor
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div
from torch_reduce_ops._core.program import Program

from .problem import AddGeometry, AddProblem


class AddKernel(IntEnum):
    """The kernels. This mirrors the enum in csrc/cuda/add/params.h."""

    # A flat add uses vectors if all tensors are aligned. With narrow elements and only `out` aligned, it
    # shifts the inputs' vectors into place. Otherwise it loads single elements.
    FLAT_VECTORS = 0
    FLAT_SHIFTED = 1
    FLAT_SCALARS = 2
    # Any other add uses vectors along the fastest dim if it can, tiles if `right` is transposed, and
    # otherwise single elements.
    VECTORS = 3
    SCALARS = 4
    TILES = 5


@mirrors("cuda/add/params.h")
class AddParams(NamedTuple):
    kernel: AddKernel
    config: LaunchConfig
    element: torch.dtype
    geometry: AddGeometry
    units: int
    units_per_dim: tuple[Divisor, ...]


# These must match the kernels as they are compiled.
_TILE_SIDE = 64
_UNITS_PER_BLOCK = {
    AddKernel.FLAT_VECTORS: MAX_THREADS,
    AddKernel.FLAT_SHIFTED: MAX_THREADS,
    AddKernel.FLAT_SCALARS: 8 * MAX_THREADS,
    AddKernel.VECTORS: 2 * MAX_THREADS,
    AddKernel.SCALARS: 4 * MAX_THREADS,
    AddKernel.TILES: 1,
}


def plan(problem: AddProblem) -> Program:
    """Returns a program of one launch, over the buffers "left", "right" and "out"."""
    geometry, element_bytes = problem.geometry, problem.dtype.itemsize
    _, _, out_misalignment = problem.misalignments
    units_per_dim = list(geometry.sizes)
    block: tuple[int, ...] = (MAX_THREADS,)
    if problem.in_vectors:
        kernel = AddKernel.FLAT_VECTORS if geometry.flat else AddKernel.VECTORS
        units_per_dim[0] //= VECTOR_BYTES // element_bytes
    elif geometry.flat and element_bytes < 4 and out_misalignment == 0:
        kernel = AddKernel.FLAT_SHIFTED
        units_per_dim[0] //= VECTOR_BYTES // element_bytes
    elif geometry.transposed:
        kernel, block = AddKernel.TILES, (WARP, MAX_THREADS // WARP)
        units_per_dim[:2] = (ceil_div(size, _TILE_SIDE) for size in geometry.sizes[:2])
    else:
        kernel = AddKernel.FLAT_SCALARS if geometry.flat else AddKernel.SCALARS

    # A flat add that is shorter than a vector has no unit, but still needs a block for its elements.
    units = prod(units_per_dim)
    blocks = max(1, ceil_div(units, _UNITS_PER_BLOCK[kernel]))
    config = launch_config(compiled_for(problem.device), blocks, block)
    divisors = tuple(divisor(max(count, 1)) for count in units_per_dim)
    params = AddParams(kernel, config, problem.dtype, geometry, units, divisors)
    launch = cuda_launch("add", params, problem.device)
    return Program.of_one_step(kernel.name.lower(), launch, "left", "right", "out")
