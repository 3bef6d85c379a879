"""Reductions in the CuTe DSL. This turns a schedule (families.py) into launches of the kernels/."""

from __future__ import annotations

from torch_reduce_ops._backends.cute import program_of
from torch_reduce_ops._backends.cute.launch import Launch, LaunchConfig, Launches, SignedDivisor
from torch_reduce_ops._backends.gpu import MAX_THREADS, WARP, DeviceInfo, accumulator_bytes, device_info
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two
from torch_reduce_ops._core.program import SCRATCH, Program

from ..problem import ReduceProblem
from ..splits import plan_splits, splits_per_chunk
from . import tuning
from .families import schedule
from .variants import Columns, Fold, LongRows, ReduceArguments, ShortRows, TinyRows, Variant

_KERNELS = {
    TinyRows: "short_rows:tiny_rows",
    ShortRows: "short_rows:short_rows",
    LongRows: "long_rows:long_rows",
    Columns: "columns:columns",
    Fold: "fold:fold",
}


def _launch(variant: Variant, config: LaunchConfig, arguments: ReduceArguments) -> Launch:
    registers = tuning.TILE_REGISTERS if isinstance(variant, Columns | Fold) else tuning.ROW_REGISTERS
    if isinstance(variant, Columns) and variant.recipe.indexed:
        registers *= 2  # An index takes two more registers for each column.
    return Launch(f"{__name__}.kernels.{_KERNELS[type(variant)]}", registers, variant, config, arguments)


def _fold_launch(fold: Fold, gpu: DeviceInfo, arguments: ReduceArguments) -> Launch:
    """Gives a row enough threads to load all its partials at once, as far as a block has them."""
    wanted_threads = next_power_of_two(ceil_div(arguments.phase_splits.value, fold.loads))
    row_threads = min(MAX_THREADS, max(arguments.splits_per_chunk, wanted_threads))
    fills_the_gpu = arguments.rows * row_threads >= MAX_THREADS * gpu.multiprocessors
    block_rows = (MAX_THREADS if fills_the_gpu else max(WARP, row_threads)) // row_threads
    row_slots = row_threads * fold.loads // arguments.splits_per_chunk if fold.recipe.ordered else row_threads
    shared_bytes = block_rows * row_slots * accumulator_bytes(fold.recipe)
    config = LaunchConfig(ceil_div(arguments.rows, block_rows), row_threads, block_rows, 1, shared_bytes)
    return _launch(fold, config, arguments)


def plan_launches(problem: ReduceProblem, gpu: DeviceInfo) -> Launches:
    geometry, element_size, reader = problem.geometry, problem.element_size, schedule(problem, gpu)
    splits = plan_splits(problem, reader.name, reader.split_length, gpu.architecture)
    launches = []
    for phase in splits.phases:
        arguments = ReduceArguments(
            rows=geometry.rows,
            outer=geometry.outer,
            inner=SignedDivisor.of(geometry.inner),
            length=geometry.length,
            outer_stride_bytes=geometry.outer_stride * element_size,
            inner_stride_bytes=geometry.inner_stride * element_size,
            reduce_stride_bytes=geometry.reduce_stride * element_size,
            out_outer_stride=geometry.out_outer_stride,
            out_inner_stride=geometry.out_inner_stride,
            run_length=SignedDivisor.of(geometry.run_length),
            run_stride_bytes=geometry.run_stride * element_size,
            span_bytes=geometry.span * element_size,
            split_length=splits.length,
            splits=splits.count,
            splits_per_chunk=splits_per_chunk(problem, splits.length),
            first_split=phase.start,
            phase_splits=SignedDivisor.of(len(phase)),
            per_outer=SignedDivisor.of(reader.per_outer),
            blocks_per_split=SignedDivisor.of(reader.tasks_per_split),
        )
        if splits.has_reads:
            blocks = ceil_div(len(phase) * reader.tasks_per_split, reader.tasks_per_block)
            config = LaunchConfig(blocks, *reader.block, reader.shared_bytes)
            launches.append(_launch(reader.variant, config, arguments))
        if splits.has_folds:
            launches.append(_fold_launch(Fold(problem.recipe), gpu, arguments))
    partials = geometry.rows * splits.count if splits.has_reads and splits.has_folds else 0
    return Launches(splits.name, launches, partials * accumulator_bytes(problem.recipe))


def plan(problem: ReduceProblem) -> Program:
    planned = plan_launches(problem, device_info(problem.device))
    partials = SCRATCH if planned.scratch_bytes else None
    return program_of(planned, problem.device, "input", "input" if problem.folds_only else partials, "out")
