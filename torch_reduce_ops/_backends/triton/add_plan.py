"""Chooses the tile and the launch for an add."""

from __future__ import annotations

from ..._geometry import ceil_div
from ..._problem import PACK_BYTES, AddProblem, Kernel
from ..gpu import can_overlap
from . import tuning
from .add_kernel import add_kernel
from .launch import Launch, Pointer, Variant

_TURNED_TILE = 64


def plan_launch(problem: AddProblem, architecture: int) -> Launch:
    g, size = problem.geometry, problem.dtype.itemsize
    operands = g.left, g.right, g.out
    fastest = [strides[:2].index(1) if 1 in strides[:2] else -1 for strides in operands]
    pack = PACK_BYTES // size
    if any(problem.misalignments) or any(
        stride % pack
        for strides, dim in zip(operands, fastest, strict=True)
        for at, stride in enumerate(strides)
        if at != dim
    ):
        pack = 1
    tile0 = tile1 = _TURNED_TILE
    if not g.turned:
        elements = tile0 = tuning.ADD_TILE_BYTES // size
        while g.rank > 1 and tile0 > 4 and tile0 >= 2 * g.sizes[0]:
            tile0 //= 4
        tile1 = elements // tile0
    constants = (
        ("OVERLAP", can_overlap(architecture)),
        ("TILE0", tile0),
        ("TILE1", tile1),
        *zip(("LEFT_FASTEST", "RIGHT_FASTEST", "OUT_FASTEST"), fastest, strict=True),
        ("PACK", pack),
        ("WHOLE_PACKS", g.rank > 1 and g.sizes[0] % pack == 0),
    )
    variant = Variant(add_kernel, (Pointer(problem.dtype, pack * size),) * 3, constants, 8 if g.turned else 4)
    programs = ceil_div(g.sizes[0], tile0) * ceil_div(g.sizes[1], tile1) * g.sizes[2] * g.sizes[3]
    return Launch(variant, programs, (*g.sizes[:3], *g.left, *g.right, *g.out), architecture)


def plan_add(problem: AddProblem, architecture: int) -> Kernel:
    return Kernel("square tiles" if problem.geometry.turned else "tiles", plan_launch(problem, architecture))
