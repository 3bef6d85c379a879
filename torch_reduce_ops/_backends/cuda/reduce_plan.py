"""Turns the cover of a reduction into the list of its launches."""

from __future__ import annotations

from typing import NamedTuple

from ..._geometry import ceil_div, next_power_of_two, round_up
from ..._problem import CHUNK, Finish, ReduceProblem
from ..gpu import WARP, Card, accumulator_bytes, can_overlap, divisor, pieces_per_chunk
from ..native import pack
from . import tuning
from .columns import cover_columns
from .cover import Cover, ReduceKernel, writes_densely
from .launch import MAX_THREADS, Overlap, launch_shape, small_divisor
from .rows import cover_rows

_FOLD_LOADS = 8
_PROGRESS_BYTES = 16


class ReducePlan(NamedTuple):
    name: str
    launches: list[bytes]
    scratch_bytes: int


def cover(problem: ReduceProblem, card: Card) -> Cover:
    return (cover_rows if problem.geometry.reduce_stride == 1 else cover_columns)(problem, card)


def _fold_shape(problem: ReduceProblem, card: Card, pieces: int, per_chunk: int) -> tuple[int, ...]:
    rows = problem.geometry.rows
    threads = min(MAX_THREADS, max(per_chunk, next_power_of_two(ceil_div(pieces, _FOLD_LOADS))))
    per_block = (
        MAX_THREADS if rows * threads >= MAX_THREADS * card.multiprocessors else max(WARP, threads)
    ) // threads
    shared_bytes = threads * per_block * _FOLD_LOADS * accumulator_bytes(problem.recipe)
    return launch_shape(card, ceil_div(rows, per_block), (threads, per_block), shared_bytes)


def _folds_alongside(problem: ReduceProblem, card: Card) -> bool:
    g = problem.geometry
    few_long_rows = g.rows <= tuning.ALONGSIDE_ROWS and g.length >= tuning.ALONGSIDE_CHUNKS * CHUNK
    return can_overlap(card.architecture) and problem.recipe.ordered and few_long_rows


def _cache_hints(problem: ReduceProblem, card: Card) -> tuple[bool, bool]:
    g = problem.geometry
    result_stays = g.rows * problem.recipe.result.itemsize <= card.cache_bytes * tuning.RESULT_SHARE_OF_CACHE
    read_bytes = min(problem.input_bytes, g.span * problem.element_size)
    # Neighbouring threads of narrow columns each read a part of another cache line.
    scattered = g.inner * problem.element_size < 128 and g.span <= 1.25 * g.rows * g.length
    return result_stays and read_bytes > card.cache_bytes, scattered


def _fields(
    problem: ReduceProblem, card: Card, c: Cover, pieces: int, per_chunk: int, finishes: bool
) -> tuple[object, ...]:
    """Those of a ReducePlan in csrc/cuda/launch.h, from `recipe` on."""
    g = problem.geometry
    jumps = g.outer_stride - g.inner * g.inner_stride, g.out_outer_stride - g.inner * g.out_inner_stride
    fastest = c.groups if c.rows_first else pieces
    tail_mask = (1 << 8 * c.tail_bytes) - 1
    return (
        problem.recipe,
        g,
        g.rows,
        jumps if g.outer > 1 else (0, 0),
        g.span * problem.element_size,
        finishes and writes_densely(problem) and problem.recipe.finish is Finish.NONE,
        (c.piece_length, pieces, per_chunk, g.length + c.padding, c.rows_first, divisor(fastest)),
        (c.tile.rows, small_divisor(c.tile.across), small_divisor(c.tile.down), c.tile.depth),
        (c.slab[:2], small_divisor(c.slab.lanes), small_divisor(c.slab.outers), c.slab.holds_results),
        _cache_hints(problem, card),
        divisor(g.inner),
        divisor(c.period),
        tuple(tail_mask >> start for start in range(0, 256, 64)),
    )


def plan_reduce(problem: ReduceProblem, card: Card) -> ReducePlan:
    g, c = problem.geometry, cover(problem, card)
    name, pieces = c.kernel.name.lower(), ceil_div(g.length + c.padding, c.piece_length)
    per_chunk = pieces_per_chunk(problem, c.piece_length)
    blocks = ceil_div(pieces * c.groups, c.items_per_block) * c.blocks_per_item
    scratch_bytes = g.rows * pieces * accumulator_bytes(problem.recipe)
    read = c.kernel, launch_shape(card, blocks, c.block, c.shared_bytes, cluster=c.blocks_per_item)
    if pieces == 1:
        steps, scratch_bytes = [read], 0
    elif _folds_alongside(problem, card):
        c = c._replace(rows_first=True)  # So that no row's fold is kept waiting.
        each_row = _fold_shape(problem, card, MAX_THREADS * _FOLD_LOADS, per_chunk)
        steps = [
            (ReduceKernel.FOLD_ALONGSIDE, each_row),
            (c.kernel, launch_shape(card, blocks + 1, c.block, c.shared_bytes, Overlap.WORK)),
            (ReduceKernel.FOLD_REST, each_row),
        ]
        name += " + fold alongside"
        scratch_bytes = round_up(scratch_bytes, _PROGRESS_BYTES) + g.rows * _PROGRESS_BYTES
    else:
        name, steps = (
            f"{name} + fold",
            [read, (ReduceKernel.FOLD, _fold_shape(problem, card, pieces, per_chunk))],
        )
    launches = [pack(step, _fields(problem, card, c, pieces, per_chunk, step is steps[-1])) for step in steps]
    return ReducePlan(name, launches, scratch_bytes)
