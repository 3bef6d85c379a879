"""Schedules a few closely packed columns, which a block stages as one contiguous range."""

from __future__ import annotations

from torch_reduce_ops._backends.cuda import tuning
from torch_reduce_ops._backends.cuda.launch import small_divisor
from torch_reduce_ops._backends.gpu import MAX_THREADS, WARP, DeviceInfo, accumulator_bytes
from torch_reduce_ops._core.geometry import (
    VECTOR_BYTES,
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import shortest_split
from .params import NarrowColumnsParams, ReduceKernel
from .schedule import SHORT_COLUMN, Schedule

# As the kernel is compiled.
NARROW_DEPTH = 32
_BATCH = 8


def _narrow_tile_bytes(problem: ReduceProblem) -> int:
    return tuning.NARROW_TILE_BYTES // (2 if problem.recipe.indexed else 1)


def fits_narrow_tile(problem: ReduceProblem) -> bool:
    g = problem.geometry
    split_bytes = min(g.length, shortest_split(problem)) * g.reduce_stride * problem.element_size
    # A block takes several outers only if gaps are under half of what it copies.
    fills_a_block = (
        split_bytes >= tuning.NARROW_LEAST_BYTES or g.outer_stride <= 2 * g.length * g.reduce_stride
    )
    packed = 0 < (g.inner - 1) * g.inner_stride < g.reduce_stride
    return packed and fills_a_block and split_bytes <= _narrow_tile_bytes(problem)


def schedule_narrow_columns(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    g, size = problem.geometry, problem.element_size
    fitting = min(CHUNK, _narrow_tile_bytes(problem) // (g.reduce_stride * size))
    split = g.length if g.length <= fitting else previous_power_of_two(fitting)
    depth = min(NARROW_DEPTH, max(_BATCH, next_power_of_two(split)))
    down, split_bytes = ceil_div(split, depth), split * g.reduce_stride * size
    outers, outer_bytes = 1, g.outer_stride * size
    if outer_bytes <= 2 * split_bytes:
        fitting = _narrow_tile_bytes(problem) // 2 // max(outer_bytes, split_bytes)
        outers = max(1, min(fitting, g.outer // gpu.multiprocessors))
    subtrees = outers * down * g.inner
    threads = round_up(ceil_div(subtrees, ceil_div(subtrees, MAX_THREADS)), WARP)
    staged_bytes = (outers - 1) * outer_bytes + split_bytes + 3 * VECTOR_BYTES
    return Schedule(
        ReduceKernel.SHORT_NARROW_COLUMNS if g.length <= SHORT_COLUMN else ReduceKernel.NARROW_COLUMNS,
        (threads,),
        staged_bytes + (subtrees * accumulator_bytes(problem.recipe) if down > 1 else 0),
        split,
        ceil_div(g.outer, outers),
        NarrowColumnsParams(outers, small_divisor(g.inner), small_divisor(down), depth),
    )
