"""Reductions in CUDA C++, by csrc/cuda/reduce/: turns a family's schedule into launches."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch_reduce_ops._backends.cuda import compiled_for, cuda_launch, tuning
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, Pdl, launch_config
from torch_reduce_ops._backends.gpu import MAX_THREADS, WARP, DeviceInfo, accumulator_bytes, divisor, has_pdl
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two, round_up
from torch_reduce_ops._core.program import SCRATCH, Program, Step
from torch_reduce_ops._core.recipe import CHUNK, Finish

from ..problem import ReduceProblem, ViewProblem
from ..splits import splits_per_chunk
from . import strided
from .columns import schedule_columns
from .params import FoldParams, ReduceKernel, ReduceParams, Splits
from .rows import schedule_rows
from .schedule import Schedule, writes_densely

_FOLD_LOADS = 8
_PROGRESS_BYTES = 16


class Launches(NamedTuple):
    name: str
    params: list[tuple[ReduceParams, Any]]  # With the family's own.
    scratch_bytes: int


def schedule(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    return (schedule_rows if problem.geometry.reduce_stride == 1 else schedule_columns)(problem, gpu)


def _fold_config(problem: ReduceProblem, gpu: DeviceInfo, splits: int, per_chunk: int) -> LaunchConfig:
    rows = problem.geometry.rows
    threads = min(MAX_THREADS, max(per_chunk, next_power_of_two(ceil_div(splits, _FOLD_LOADS))))
    fills_the_gpu = rows * threads >= MAX_THREADS * gpu.multiprocessors
    per_block = (MAX_THREADS if fills_the_gpu else max(WARP, threads)) // threads
    shared_bytes = threads * per_block * _FOLD_LOADS * accumulator_bytes(problem.recipe)
    return launch_config(gpu, ceil_div(rows, per_block), (threads, per_block), shared_bytes)


def _folds_concurrently(problem: ReduceProblem, gpu: DeviceInfo, s: Schedule) -> bool:
    g = problem.geometry
    # Partials that a fold loads all at once are added sooner than a third launch would start.
    many = g.length > MAX_THREADS * _FOLD_LOADS * s.split_length
    few_long_rows = (
        g.rows <= tuning.CONCURRENT_FOLD_ROWS and g.length >= tuning.CONCURRENT_FOLD_CHUNKS * CHUNK
    )
    return has_pdl(gpu.architecture) and problem.recipe.ordered and few_long_rows and many


def _read_params(problem: ReduceProblem, gpu: DeviceInfo, s: Schedule, rows_first: bool) -> ReduceParams:
    g = problem.geometry
    splits, span_bytes = ceil_div(g.length + s.padding, s.split_length), g.span * problem.element_size
    blocks = ceil_div(splits * s.groups, s.tasks_per_block) * s.cluster_blocks
    result_stays = g.rows * problem.recipe.result.itemsize <= gpu.cache_bytes * tuning.RESULT_SHARE_OF_CACHE
    return ReduceParams(
        kernel=s.kernel,
        config=launch_config(gpu, blocks, s.block, s.shared_bytes, cluster_blocks=s.cluster_blocks),
        stores_plainly=writes_densely(problem) and problem.recipe.finish is Finish.NONE,
        recipe=problem.recipe,
        geometry=g,
        rows=g.rows,
        outer_jump=g.outer_stride - g.inner * g.inner_stride if g.outer > 1 else 0,
        out_outer_jump=g.out_outer_stride - g.inner * g.out_inner_stride if g.outer > 1 else 0,
        span_bytes=span_bytes,
        evict_first=result_stays and min(problem.input_bytes, span_bytes) > gpu.cache_bytes,
        splits=Splits(
            s.split_length,
            splits,
            g.length + s.padding,
            rows_first,
            divisor(s.groups if rows_first else splits),
        ),
        inner=divisor(g.inner),
    )


def _fold_alone(problem: ReduceProblem, gpu: DeviceInfo) -> Launches:
    params = _read_params(
        problem, gpu, Schedule(ReduceKernel.FOLD, (WARP,), 0, CHUNK, problem.geometry.rows), False
    )
    config = _fold_config(problem, gpu, params.splits.count, 1)
    return Launches("fold", [(params._replace(config=config), FoldParams(1))], 0)


def plan_launches(problem: ReduceProblem, gpu: DeviceInfo) -> Launches:
    if problem.folds_only:
        return _fold_alone(problem, gpu)
    s = schedule(problem, gpu)
    concurrent = _folds_concurrently(problem, gpu, s)
    # Taking all rows' first splits first keeps no row's concurrent fold waiting.
    whole, name = _read_params(problem, gpu, s, s.rows_first or concurrent), s.kernel.name.lower()
    splits = whole.splits.count
    if splits == 1:
        return Launches(name, [(whole, s.params)], 0)

    read, per_chunk = whole._replace(stores_plainly=False), splits_per_chunk(problem, s.split_length)
    scratch_bytes = whole.rows * splits * accumulator_bytes(problem.recipe)

    def fold(kernel: ReduceKernel, splits: int) -> tuple[ReduceParams, FoldParams]:
        config = _fold_config(problem, gpu, splits, per_chunk)
        return whole._replace(kernel=kernel, config=config), FoldParams(per_chunk)

    if not concurrent:
        return Launches(f"{name} + fold", [(read, s.params), fold(ReduceKernel.FOLD, splits)], scratch_bytes)
    read = read._replace(config=read.config._replace(blocks=read.config.blocks + 1, pdl=Pdl.NO_WAIT))
    first, last = (
        fold(each, MAX_THREADS * _FOLD_LOADS)
        for each in (ReduceKernel.CONCURRENT_FOLD, ReduceKernel.FOLD_REST)
    )
    scratch_bytes = round_up(scratch_bytes, _PROGRESS_BYTES) + whole.rows * _PROGRESS_BYTES
    return Launches(f"{name} + concurrent fold", [first, (read, s.params), last], scratch_bytes)


def plan(problem: ReduceProblem | ViewProblem) -> Program:
    if isinstance(problem, ViewProblem):
        return strided.plan(problem)
    gpu = compiled_for(problem.device)
    name, params, scratch_bytes = plan_launches(problem, gpu)
    if scratch_bytes and (view := strided.in_place_of(params[-2][0].kernel, problem, gpu)):
        return strided.plan(view)
    partials = "input" if problem.folds_only else SCRATCH if scratch_bytes else None
    steps = [Step(cuda_launch("reduce", each, problem.device), ("input", "out", partials)) for each in params]
    return Program(name, steps, scratch_bytes)
