"""`add` in CUDA C++, by csrc/cuda/add/."""

from __future__ import annotations

from enum import IntEnum
from math import prod
from typing import NamedTuple

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cuda import compiled_for, cuda_kernel
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.gpu import MAX_THREADS, WARP, Divisor, divisor
from torch_reduce_ops._backends.native import mirrors, pack
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from .problem import AddGeometry, AddProblem

_TILE = 64


class AddKernel(IntEnum):
    FLAT_VECTORS = 0
    FLAT_SHIFTED = 1
    FLAT_SCALARS = 2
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


# As the kernels are compiled.
_UNITS_PER_THREAD = {
    AddKernel.FLAT_VECTORS: 1,
    AddKernel.FLAT_SHIFTED: 1,
    AddKernel.FLAT_SCALARS: 8,
    AddKernel.VECTORS: 2,
    AddKernel.SCALARS: 4,
}


def plan(problem: AddProblem) -> Kernel:
    g = problem.geometry
    extents = list(g.sizes)
    block: tuple[int, ...] = (MAX_THREADS,)
    if problem.in_vectors:
        kernel = AddKernel.FLAT_VECTORS if g.flat else AddKernel.VECTORS
        extents[0] //= VECTOR_BYTES // problem.dtype.itemsize
    elif g.flat and problem.dtype.itemsize < 4 and not problem.misalignments[2]:
        kernel = AddKernel.FLAT_SHIFTED
        extents[0] //= VECTOR_BYTES // problem.dtype.itemsize
    elif g.transposed:
        kernel, block = AddKernel.TILES, (WARP, MAX_THREADS // WARP)
        extents[:2] = (ceil_div(size, _TILE) for size in extents[:2])
    else:
        kernel = AddKernel.FLAT_SCALARS if g.flat else AddKernel.SCALARS
    count = prod(extents)
    per_block = 1 if kernel is AddKernel.TILES else MAX_THREADS * _UNITS_PER_THREAD[kernel]
    config = launch_config(compiled_for(problem.device), max(1, ceil_div(count, per_block)), block)
    divisors = tuple(divisor(max(extent, 1)) for extent in extents)
    params = AddParams(kernel, config, problem.dtype, g, count, divisors)
    return cuda_kernel(kernel.name.lower(), problem.device, [("add", pack(params))])
