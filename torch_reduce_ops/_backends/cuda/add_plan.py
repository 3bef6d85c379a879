"""Chooses the kernel and the launch for an add."""

from __future__ import annotations

from enum import IntEnum
from math import prod

from ..._geometry import ceil_div
from ..._problem import PACK_BYTES, AddProblem
from ..gpu import WARP, Card, divisor
from ..native import pack
from .launch import MAX_THREADS, launch_shape

_TILE = 64


class AddKernel(IntEnum):
    FLAT_PACKS = 0
    FLAT_SHIFTED = 1
    FLAT_SCALARS = 2
    PACKS = 3
    SCALARS = 4
    TILES = 5


_UNITS_PER_THREAD = {
    AddKernel.FLAT_PACKS: 1,
    AddKernel.FLAT_SHIFTED: 1,
    AddKernel.FLAT_SCALARS: 8,
    AddKernel.PACKS: 2,
    AddKernel.SCALARS: 4,
}


def plan_add(problem: AddProblem, card: Card) -> tuple[str, bytes]:
    g = problem.geometry
    extents = list(g.sizes)
    block: tuple[int, ...] = (MAX_THREADS,)
    if problem.in_packs:
        kernel = AddKernel.FLAT_PACKS if g.flat else AddKernel.PACKS
        extents[0] //= PACK_BYTES // problem.dtype.itemsize
    elif g.flat and problem.dtype.itemsize < 4 and not problem.misalignments[2]:
        kernel = AddKernel.FLAT_SHIFTED
        extents[0] //= PACK_BYTES // problem.dtype.itemsize
    elif g.turned:
        kernel, block = AddKernel.TILES, (WARP, MAX_THREADS // WARP)
        extents[:2] = (ceil_div(size, _TILE) for size in extents[:2])
    else:
        kernel = AddKernel.FLAT_SCALARS if g.flat else AddKernel.SCALARS
    count = prod(extents)
    per_block = 1 if kernel is AddKernel.TILES else MAX_THREADS * _UNITS_PER_THREAD[kernel]
    shape = launch_shape(card, max(1, ceil_div(count, per_block)), block)
    divisors = tuple(divisor(max(extent, 1)) for extent in extents)
    return kernel.name.lower(), pack(kernel, shape, problem.dtype, g, count, divisors)
