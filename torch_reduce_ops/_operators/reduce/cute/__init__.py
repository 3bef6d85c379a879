"""Reductions in the CuTe DSL: turns a family's schedule into launches."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cute import lazily_bound, tuning
from torch_reduce_ops._backends.cute.launch import Launch, LaunchConfig, Plan, SignedDivisor
from torch_reduce_ops._backends.gpu import MAX_THREADS, WARP, DeviceInfo, accumulator_bytes, device_info
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK
from torch_reduce_ops._core.torch_private.eager import current_cuda_stream

from ..problem import ReduceProblem
from ..splits import phases, splits_per_chunk
from .families import schedule
from .variants import Columns, Fold, LongRows, ReduceArguments, ShortRows, TinyRows, Variant

_BODIES = {
    TinyRows: "short_rows:tiny_rows",
    ShortRows: "short_rows:short_rows",
    LongRows: "long_rows:long_rows",
    Columns: "columns:columns",
    Fold: "fold:fold",
}


def _launch(variant: Variant, config: LaunchConfig, arguments: ReduceArguments) -> Launch:
    registers = tuning.WIDE_REGISTERS if isinstance(variant, Columns | Fold) else tuning.REGISTERS
    if isinstance(variant, Columns) and variant.recipe.indexed:
        registers *= 2  # An index is two more words for each column.
    return Launch(f"{__name__}.kernels.{_BODIES[type(variant)]}", registers, variant, config, arguments)


def _fold(fold: Fold, gpu: DeviceInfo, arguments: ReduceArguments) -> Launch:
    wanted = next_power_of_two(ceil_div(arguments.covered_splits.value, fold.loads))
    threads = min(MAX_THREADS, max(arguments.splits_per_chunk, wanted))
    crowded = arguments.rows * threads >= MAX_THREADS * gpu.multiprocessors
    rows = (MAX_THREADS if crowded else max(WARP, threads)) // threads
    slots = threads * fold.loads // arguments.splits_per_chunk if fold.recipe.ordered else threads
    shared_bytes = rows * slots * accumulator_bytes(fold.recipe)
    return _launch(
        fold, LaunchConfig(ceil_div(arguments.rows, rows), threads, rows, 1, shared_bytes), arguments
    )


def plan_launches(problem: ReduceProblem, gpu: DeviceInfo) -> Plan:
    g, size, c = problem.geometry, problem.element_size, schedule(problem, gpu)
    if problem.folds_only:
        c = c._replace(split_length=CHUNK)
    splits = ceil_div(g.length, c.split_length)
    per_chunk = splits_per_chunk(problem, c.split_length)
    launches = []
    for covered in phases(problem, splits, per_chunk, gpu.architecture):
        arguments = ReduceArguments(
            rows=g.rows,
            outer=g.outer,
            inner=SignedDivisor.of(g.inner),
            length=g.length,
            outer_stride=g.outer_stride * size,
            inner_stride=g.inner_stride * size,
            reduce_stride=g.reduce_stride * size,
            out_outer_stride=g.out_outer_stride,
            out_inner_stride=g.out_inner_stride,
            run_length=SignedDivisor.of(g.run_length),
            run_stride=g.run_stride * size,
            span_bytes=g.span * size,
            split_length=c.split_length,
            splits=splits,
            splits_per_chunk=per_chunk,
            first_split=covered.start,
            covered_splits=SignedDivisor.of(len(covered)),
            per_outer=SignedDivisor.of(c.per_outer),
            blocks_per_split=SignedDivisor.of(c.tasks_per_split),
        )
        blocks = ceil_div(len(covered) * c.tasks_per_split, c.tasks_per_block)
        if not problem.folds_only:
            launches.append(_launch(c.variant, LaunchConfig(blocks, *c.block, c.shared_bytes), arguments))
        if splits > 1 or problem.folds_only:
            launches.append(_fold(Fold(problem.recipe), gpu, arguments))
    if problem.folds_only:
        return Plan("fold", launches)
    if splits == 1:
        return Plan(c.name, launches)
    return Plan(f"{c.name} + fold", launches, g.rows * splits * accumulator_bytes(problem.recipe))


def plan(problem: ReduceProblem) -> Kernel:
    planned = plan_launches(problem, device_info(problem.device))
    launches, index = lazily_bound(planned, problem.device), problem.device.index

    def run_whole(input: Tensor, out: Tensor) -> None:
        launches()[0](input.data_ptr(), 0, out.data_ptr(), current_cuda_stream(index))

    def run_split(input: Tensor, out: Tensor) -> None:
        scratch = input if problem.folds_only else input.new_empty(planned.scratch_bytes, dtype=torch.uint8)
        arguments = input.data_ptr(), scratch.data_ptr(), out.data_ptr(), current_cuda_stream(index)
        for launch in launches():
            launch(*arguments)

    return Kernel(planned.name, run_split if planned.scratch_bytes or problem.folds_only else run_whole)
