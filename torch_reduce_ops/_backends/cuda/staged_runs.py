"""Covers ordered rows that lie in many short runs, by staging the runs in shared memory."""

from __future__ import annotations

from ..._geometry import ceil_div, previous_power_of_two, round_up
from ..._problem import CHUNK, ReduceProblem
from ..gpu import WARP, Card, accumulator_bytes, shortest_piece
from . import tuning
from .cover import SEGMENT_BYTES, Cover, ReduceKernel, Tile, enough_blocks, in_segments, stretches
from .launch import MAX_THREADS, MOST_SHARED_BYTES

_MOST_ROWS_IN_PIECES = 8


def _cover(problem: ReduceProblem, rows: int, piece: int) -> Cover:
    g, size = problem.geometry, problem.element_size
    lanes, across = in_segments(piece * size)
    # A piece may start at a run's last element, and its spare segments are read too.
    runs = ceil_div(across * SEGMENT_BYTES // size - 1, g.run_length) + 1
    threads = min(MAX_THREADS // 2 if size == 2 else MAX_THREADS, round_up(rows * across, WARP))
    stretch = (rows - 1) * g.inner_stride + g.run_length
    slab = stretches(runs, stretch * size, g.run_stride * size, threads)
    return Cover(
        ReduceKernel.STAGED_RUNS,
        (threads,),
        slab.bytes + rows * across // lanes * accumulator_bytes(problem.recipe),
        piece,
        ceil_div(g.rows, rows),
        Tile(rows, across, g.run_length, lanes),
        period=g.run_length,
        slab=slab,
    )


def cover_staged_runs(problem: ReduceProblem, card: Card) -> Cover | None:
    """None unless joining runs would be common, and a block can hold its part."""
    g, size = problem.geometry, problem.element_size
    run_bytes = g.run_length * size
    joins = g.runs > 1 and run_bytes % SEGMENT_BYTES and run_bytes <= tuning.STAGED_RUN_BYTES
    if not (joins and problem.recipe.ordered and g.outer == 1):
        return None
    slab_bytes = tuning.RUN_SLAB_BYTES // (2 if problem.input_bytes < enough_blocks(card) * 8192 else 1)
    # The same run of neighbouring rows makes one longer stretch. A last block with fewer costs little.
    most_rows = max(1, g.rows // 8) if g.inner_stride <= g.run_length * 9 // 8 else 1
    if g.length <= CHUNK:
        rows, piece = max(1, min(most_rows, slab_bytes // ((g.runs + 1) * run_bytes))), g.length
    else:
        if size == 2 and run_bytes > 256 and g.length > 8 * CHUNK:
            most_rows = 1  # Its stretches are long enough, and longer pieces waste less at their ends.
        rows = previous_power_of_two(
            min(most_rows, _MOST_ROWS_IN_PIECES, tuning.STAGED_RUN_BYTES // run_bytes)
        )
        piece = max(shortest_piece(problem), slab_bytes // rows // size)
    cover = _cover(problem, rows, piece)
    worth_a_block = rows * piece * size >= slab_bytes // 4
    return cover if worth_a_block and cover.shared_bytes <= MOST_SHARED_BYTES * 3 // 4 else None
