"""Plans reductions in the CuTe DSL, by turning a schedule (families.py) into launches of the kernels/.

A *row* is the elements that are reduced to one result. A long row is cut into *splits*. A reading kernel
reduces each split to a *partial*, and the *fold* kernel combines each row's partials. A very long row takes
several *phases*, each of which launches both kernels for some of the splits (../splits.py).
"""

from __future__ import annotations

from torch_reduce_ops._backends.cute import Launches
from torch_reduce_ops._backends.cute.launch import Launch, LaunchConfig
from torch_reduce_ops._backends.gpu import DeviceInfo, accumulator_bytes, device_info, divisor
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, round_up
from torch_reduce_ops._core.program import SCRATCH, Program, Step

from ..problem import ReduceProblem
from ..splits import plan_splits, splits_per_chunk
from . import tuning
from .families import fold_config, schedule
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


def plan(problem: ReduceProblem, gpu: DeviceInfo | None = None) -> Program:
    """Returns a program of one step, over the buffers "input" and "out". Only tests pass a GPU."""
    gpu = gpu or device_info(problem.device)
    geometry, element_size, reader = problem.geometry, problem.element_size, schedule(problem, gpu)
    splits = plan_splits(problem, reader.name, reader.split_length, gpu.architecture)
    fold, launches = Fold(problem.recipe), []
    for phase in splits.phases:
        arguments = ReduceArguments(
            rows=geometry.rows,
            outer=geometry.outer,
            inner=divisor(geometry.inner),
            length=geometry.length,
            outer_stride_bytes=geometry.outer_stride * element_size,
            inner_stride_bytes=geometry.inner_stride * element_size,
            reduce_stride_bytes=geometry.reduce_stride * element_size,
            out_outer_stride=geometry.out_outer_stride,
            out_inner_stride=geometry.out_inner_stride,
            run_length=divisor(geometry.run_length),
            run_stride_bytes=geometry.run_stride * element_size,
            span_bytes=geometry.span * element_size,
            split_length=splits.length,
            splits=splits.count,
            splits_per_chunk=splits_per_chunk(problem, splits.length),
            first_split=phase.start,
            phase_splits=divisor(len(phase)),
            per_outer=divisor(reader.per_outer),
            blocks_per_split=divisor(reader.tasks_per_split),
        )
        if splits.has_reads:
            blocks = ceil_div(len(phase) * reader.tasks_per_split, reader.tasks_per_block)
            config = LaunchConfig(blocks, *reader.block, reader.shared_bytes)
            launches.append(_launch(reader.variant, config, arguments))
        if splits.has_folds:
            launches.append(_launch(fold, fold_config(fold, gpu, arguments), arguments))
    partials, scratch_bytes = "input" if problem.folds_only else None, 0
    if splits.has_reads and splits.has_folds:
        partials, scratch_bytes = SCRATCH, geometry.rows * splits.count * accumulator_bytes(problem.recipe)
    step = Step(Launches(problem.device, launches), ("input", partials, "out"))
    # With a size rounded to 16 bytes, the step gets the scratch tensor itself, which saves making a view of
    # it.
    return Program(splits.name, [step], round_up(scratch_bytes, VECTOR_BYTES))
