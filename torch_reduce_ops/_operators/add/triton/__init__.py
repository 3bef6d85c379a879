"""`add` in Triton: chooses the tile and the launch."""

from __future__ import annotations

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import has_pdl
from torch_reduce_ops._backends.triton import architecture_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from ..problem import AddProblem
from .kernel import add_kernel


def plan_launch(problem: AddProblem, architecture: int) -> Launch:
    g, size = problem.geometry, problem.dtype.itemsize
    operands = g.strides
    fastest = [strides[:2].index(1) if 1 in strides[:2] else -1 for strides in operands]
    vector = VECTOR_BYTES // size
    if any(problem.misalignments) or any(
        stride % vector
        for strides, dim in zip(operands, fastest, strict=True)
        for at, stride in enumerate(strides)
        if at != dim
    ):
        vector = 1
    tile0 = tile1 = tuning.ADD_TRANSPOSED_TILE
    if not g.transposed:
        elements = tile0 = tuning.ADD_TILE_BYTES // size
        while g.rank > 1 and tile0 > tuning.ADD_TILE_STEP and tile0 >= 2 * g.sizes[0]:
            tile0 //= tuning.ADD_TILE_STEP
        tile1 = elements // tile0
    constants = (
        ("PDL", has_pdl(architecture)),
        ("TILE0", tile0),
        ("TILE1", tile1),
        *zip(("LEFT_FASTEST", "RIGHT_FASTEST", "OUT_FASTEST"), fastest, strict=True),
        ("VECTOR", vector),
        ("WHOLE_VECTORS", g.rank > 1 and g.sizes[0] % vector == 0),
    )
    warps = tuning.ADD_TRANSPOSED_WARPS if g.transposed else tuning.ADD_WARPS
    variant = Variant(add_kernel, (Pointer(problem.dtype, vector * size),) * 3, constants, warps)
    programs = ceil_div(g.sizes[0], tile0) * ceil_div(g.sizes[1], tile1) * g.sizes[2] * g.sizes[3]
    return Launch(
        variant, programs, (*g.sizes[:3], *g.left_strides, *g.right_strides, *g.out_strides), architecture
    )


def plan(problem: AddProblem) -> Kernel:
    architecture = architecture_of(problem.device)
    return Kernel(
        "square tiles" if problem.geometry.transposed else "tiles", plan_launch(problem, architecture)
    )
