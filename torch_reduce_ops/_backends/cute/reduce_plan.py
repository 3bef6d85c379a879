"""Turns a family's cover of a reduction into the list of its launches."""

from __future__ import annotations

from ..._geometry import ceil_div, next_power_of_two
from ..._problem import ReduceProblem
from ..gpu import WARP, Card, accumulator_bytes, phases, pieces_per_chunk
from .families import cover
from .launch import MAX_THREADS, Divisor, Fold, Launch, Plan, ReduceArguments, Shape


def _fold(fold: Fold, card: Card, arguments: ReduceArguments) -> Launch:
    wanted = next_power_of_two(ceil_div(arguments.covered_pieces.value, fold.loads))
    threads = min(MAX_THREADS, max(arguments.pieces_per_chunk, wanted))
    crowded = arguments.rows * threads >= MAX_THREADS * card.multiprocessors
    rows = (MAX_THREADS if crowded else max(WARP, threads)) // threads
    slots = threads * fold.loads // arguments.pieces_per_chunk if fold.recipe.ordered else threads
    shared_bytes = rows * slots * accumulator_bytes(fold.recipe)
    return Launch(fold, Shape(ceil_div(arguments.rows, rows), threads, rows, 1, shared_bytes), arguments)


def plan_reduce(problem: ReduceProblem, card: Card) -> Plan:
    g, size, c = problem.geometry, problem.element_size, cover(problem, card)
    pieces = ceil_div(g.length, c.piece_length)
    per_chunk = pieces_per_chunk(problem, c.piece_length)
    launches = []
    for covered in phases(problem, pieces, per_chunk, card.architecture):
        arguments = ReduceArguments(
            rows=g.rows,
            outer=g.outer,
            inner=Divisor.of(g.inner),
            length=g.length,
            outer_stride=g.outer_stride * size,
            inner_stride=g.inner_stride * size,
            reduce_stride=g.reduce_stride * size,
            out_outer_stride=g.out_outer_stride,
            out_inner_stride=g.out_inner_stride,
            run_length=Divisor.of(g.run_length),
            run_stride=g.run_stride * size,
            span_bytes=g.span * size,
            piece_length=c.piece_length,
            pieces=pieces,
            pieces_per_chunk=per_chunk,
            first_piece=covered.start,
            covered_pieces=Divisor.of(len(covered)),
            per_outer=Divisor.of(c.per_outer),
            blocks_per_piece=Divisor.of(c.items_per_piece),
        )
        blocks = ceil_div(len(covered) * c.items_per_piece, c.items_per_block)
        launches.append(Launch(c.variant, Shape(blocks, *c.block, c.shared_bytes), arguments))
        if pieces > 1:
            launches.append(_fold(Fold(problem.recipe), card, arguments))
    if pieces == 1:
        return Plan(c.name, launches)
    return Plan(f"{c.name} + fold", launches, g.rows * pieces * accumulator_bytes(problem.recipe))
