"""Schedules ordered rows that lie in many short runs, by staging the runs in shared memory."""

from __future__ import annotations

from torch_reduce_ops._backends.cuda import tuning
from torch_reduce_ops._backends.cuda.launch import small_divisor
from torch_reduce_ops._backends.gpu import (
    MAX_SHARED_BYTES,
    MAX_THREADS,
    WARP,
    DeviceInfo,
    accumulator_bytes,
    divisor,
)
from torch_reduce_ops._core.geometry import ceil_div, previous_power_of_two, round_up
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import shortest_split
from .params import ReduceKernel, Slices, StagedRunsParams
from .schedule import SLICE_BYTES, Schedule, enough_blocks, in_slices, staged_ranges, with_gaps


def _schedule(problem: ReduceProblem, rows: int, split: int) -> Schedule:
    g, size = problem.geometry, problem.element_size
    lanes, per_row = in_slices(split * size)
    # A split may start at a run's last element, and its spare slices are read too.
    runs = ceil_div(per_row * SLICE_BYTES // size - 1, g.run_length) + 1
    threads = min(tuning.SMALL_BLOCK if size == 2 else MAX_THREADS, round_up(rows * per_row, WARP))
    covered = (rows - 1) * g.inner_stride + g.run_length
    staging = staged_ranges(runs, covered * size, g.run_stride * size, threads)
    return Schedule(
        ReduceKernel.STAGED_RUNS,
        (threads,),
        staging.bytes + rows * per_row // lanes * accumulator_bytes(problem.recipe),
        split,
        ceil_div(g.rows, rows),
        StagedRunsParams(
            Slices(rows, small_divisor(per_row), lanes),
            divisor(g.run_length),
            small_divisor(g.run_length),
            staging,
        ),
    )


def schedule_staged_runs(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    """None unless joining runs would be common, and a block can hold its part."""
    g, size = problem.geometry, problem.element_size
    run_bytes = g.run_length * size
    joins = g.runs > 1 and run_bytes % SLICE_BYTES and run_bytes <= tuning.STAGED_RUN_BYTES
    if not (joins and problem.recipe.ordered and g.outer == 1):
        return None
    tile_bytes = tuning.RUN_TILE_BYTES // (
        2 if problem.input_bytes < enough_blocks(gpu) * tuning.RUN_SMALL_INPUT_BYTES else 1
    )
    # The same run of neighbouring rows makes one longer range.
    most_rows = max(1, g.rows // tuning.RUN_FEWEST_BLOCKS) if g.inner_stride <= with_gaps(g.run_length) else 1
    if g.length <= CHUNK:
        rows, split = max(1, min(most_rows, tile_bytes // ((g.runs + 1) * run_bytes))), g.length
    else:
        rows = previous_power_of_two(
            min(most_rows, tuning.RUN_ROWS_PER_SPLIT, tuning.STAGED_RUN_BYTES // run_bytes)
        )
        split = max(shortest_split(problem), tile_bytes // rows // size)
    found = _schedule(problem, rows, split)
    worth_a_block = rows * split * size >= tile_bytes * tuning.RUN_LEAST_FILL
    return (
        found if worth_a_block and found.shared_bytes <= MAX_SHARED_BYTES * tuning.RUN_SHARED_SHARE else None
    )
