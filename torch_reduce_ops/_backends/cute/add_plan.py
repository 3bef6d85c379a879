"""Chooses the kernel and the launch for an add."""

from __future__ import annotations

from math import prod

from ..._geometry import ADD_RANK, ceil_div
from ..._problem import PACK_BYTES, AddProblem
from . import tuning
from .launch import MAX_THREADS, AddArguments, AddTiles, AddUnits, Divisor, Launch, Plan, Shape


def _arguments(problem: AddProblem, extents: list[int]) -> AddArguments:
    return AddArguments(prod(extents), tuple(Divisor.of(max(n, 1)) for n in extents), *problem.geometry)


def _tiles(problem: AddProblem) -> Plan:
    g, size = problem.geometry, problem.dtype.itemsize
    width = PACK_BYTES // size
    steps = (*g.sizes[:2], *g.left[1:], *g.out[1:], g.right[0], *g.right[2:])
    dense = g.left[0] == g.out[0] == g.right[1] == 1
    if not dense or any(problem.misalignments) or any(step % width for step in steps):
        width = 1
    side = min(128, max(64, tuning.ADD_TILE_BYTES // size)) if width > 1 else 64
    arguments = _arguments(problem, [ceil_div(n, side) for n in g.sizes[:2]] + list(g.sizes[2:]))
    shape = Shape(arguments.count, MAX_THREADS, shared_bytes=side * side * size)
    name = "pack_tiles" if width > 1 else "tiles"
    return Plan(name, [Launch(AddTiles(problem.dtype, width, side), shape, arguments)])


def _units(problem: AddProblem) -> Plan:
    g, packed = problem.geometry, problem.in_packs
    width = PACK_BYTES // problem.dtype.itemsize if packed else 1
    if g.flat:
        units = tuning.ADD_PACKS_PER_THREAD if packed else tuning.ADD_SCALARS_PER_THREAD
    else:
        units = 2 if packed else 4
    broadcast = packed and g.left[0] == 0, packed and g.right[0] == 0
    rank = 1 if g.flat else 2 if g.rank <= 2 else ADD_RANK
    variant = AddUnits(problem.dtype, width, units, rank, g.flat, broadcast)
    arguments = _arguments(problem, [g.sizes[0] // width, *g.sizes[1:]])
    shape = Shape(max(1, ceil_div(arguments.count, tuning.ADD_THREADS * units)), tuning.ADD_THREADS)
    name = ("flat_" if g.flat else "") + ("packs" if packed else "scalars")
    return Plan(name, [Launch(variant, shape, arguments)])


def plan_add(problem: AddProblem) -> Plan:
    return _tiles(problem) if problem.geometry.turned and not problem.in_packs else _units(problem)
