"""`add` in Triton. This chooses the tile for the kernel in kernel.py, and plans its launch."""

from __future__ import annotations

from collections.abc import Sequence

from torch_reduce_ops._backends.gpu import DeviceInfo, has_pdl
from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div
from torch_reduce_ops._core.program import Program

from ..problem import AddProblem
from . import tuning
from .kernel import add_kernel


def _dense_dim(strides: Sequence[int]) -> int:
    """Returns which of a tile's two dims has a stride of 1, or -1 if neither has."""
    return strides.index(1) if 1 in strides[:2] else -1


def _elements_per_load(problem: AddProblem) -> int:
    """Returns the elements of a vector if each operand can be read in aligned vectors, and otherwise 1."""
    vector = VECTOR_BYTES // problem.dtype.itemsize
    for strides in problem.geometry.strides:
        if any(stride % vector for dim, stride in enumerate(strides) if dim != _dense_dim(strides)):
            return 1
    return 1 if any(problem.misalignments) else vector


def plan(problem: AddProblem, gpu: DeviceInfo | None = None) -> Program:
    """Returns a program of one launch, over the buffers "left", "right" and "out". Only tests pass a GPU."""
    architecture = (gpu or target_of(problem.device)).architecture
    geometry, vector = problem.geometry, _elements_per_load(problem)
    size0, size1, size2, size3 = geometry.sizes
    if geometry.transposed:
        tile0 = tile1 = tuning.TRANSPOSED_TILE_ELEMENTS
    else:
        tile0, tile1 = tuning.TILE_BYTES // problem.dtype.itemsize, 1
        while geometry.rank > 1 and tile0 > tuning.TILE_NARROWING and tile0 >= 2 * size0:
            tile0, tile1 = tile0 // tuning.TILE_NARROWING, tile1 * tuning.TILE_NARROWING
    constants = (
        ("PDL", has_pdl(architecture)),
        ("TILE0", tile0),
        ("TILE1", tile1),
        ("LEFT_DENSE_DIM", _dense_dim(geometry.left_strides)),
        ("RIGHT_DENSE_DIM", _dense_dim(geometry.right_strides)),
        ("OUT_DENSE_DIM", _dense_dim(geometry.out_strides)),
        ("VECTOR", vector),
        ("SIZE0_IN_VECTORS", geometry.rank > 1 and size0 % vector == 0),
    )
    pointer = Pointer(problem.dtype, vector * problem.dtype.itemsize)
    warps = tuning.TRANSPOSED_WARPS if geometry.transposed else tuning.WARPS
    programs = ceil_div(size0, tile0) * ceil_div(size1, tile1) * size2 * size3
    integers = size0, size1, size2, *geometry.left_strides, *geometry.right_strides, *geometry.out_strides
    launch = Launch(Variant(add_kernel, (pointer,) * 3, constants, warps), programs, integers, architecture)
    name = "square tiles" if geometry.transposed else "tiles"
    return Program.of_one_step(name, launch, "left", "right", "out")
