"""Turns a family's cover of a reduction into the list of its launches."""

from __future__ import annotations

from typing import NamedTuple

from ..._geometry import ceil_div, next_power_of_two
from ..._problem import CHUNK, ReduceProblem
from ..gpu import Card, phases
from ..native import pack
from .families import ReduceKernel, accumulator_bytes, cover
from .launch import MAX_THREADS, WARP, Overlap, can_overlap, divisor, launch_shape

_FOLD_LOADS = 8


class ReducePlan(NamedTuple):
    name: str
    launches: list[bytes]
    scratch_bytes: int


def _fold_shape(problem: ReduceProblem, card: Card, pieces: int, per_chunk: int) -> tuple[int, ...]:
    rows = problem.geometry.rows
    threads = min(MAX_THREADS, max(per_chunk, next_power_of_two(ceil_div(pieces, _FOLD_LOADS))))
    per_block = (
        MAX_THREADS if rows * threads >= MAX_THREADS * card.multiprocessors else max(WARP, threads)
    ) // threads
    shared_bytes = threads * per_block * _FOLD_LOADS * accumulator_bytes(problem)
    return launch_shape(card, ceil_div(rows, per_block), (threads, per_block), shared_bytes)


def plan_reduce(problem: ReduceProblem, card: Card) -> ReducePlan:
    g, c = problem.geometry, cover(problem, card)
    pieces = ceil_div(g.length, c.piece_length)
    per_chunk = CHUNK // c.piece_length if pieces > 1 and problem.recipe.ordered else 1

    def launch(kernel: ReduceKernel, shape: tuple[int, ...], covered: range) -> bytes:
        return pack(
            kernel,
            shape,
            problem.recipe,
            g,
            g.span * problem.element_size,
            (c.piece_length, pieces, per_chunk, covered.start, divisor(len(covered))),
            *map(divisor, (g.inner, g.run_length, g.rows, c.packs_per_outer, c.items_per_piece)),
            c.rows_per_block,
        )

    launches = []
    for covered in phases(problem, pieces, per_chunk, can_overlap(card)):
        blocks = ceil_div(len(covered) * c.items_per_piece, c.items_per_block)
        overlap = Overlap.WORK if covered.start else Overlap.STARTUP
        launches.append(
            launch(c.kernel, launch_shape(card, blocks, c.block, c.shared_bytes, overlap), covered)
        )
        if pieces > 1:
            launches.append(
                launch(ReduceKernel.FOLD, _fold_shape(problem, card, len(covered), per_chunk), covered)
            )
    if pieces == 1:
        return ReducePlan(c.kernel.name.lower(), launches, 0)
    return ReducePlan(
        f"{c.kernel.name.lower()} + fold", launches, g.rows * pieces * accumulator_bytes(problem)
    )
