"""Plans reductions on the `cuda` backend, whose kernels are in csrc/cuda/reduce/.

A *row* is the elements that are reduced to one result. If the reduced dim is not the fastest in memory, rows
are called *columns*. A long row is cut into *splits*, which different blocks reduce to *partials*, and a
second kernel, the *fold*, combines those. A *chunk* is the 8192 elements that are summed as one tree
(docs/order.md). A problem's *recipe* gives its dtypes and its arithmetic, and its *geometry* is its layout.

A *family* is a kernel for one sort of layout, and its header says how its threads share the work. Here the
first family that suits a problem gives its `Schedule`, from which the launch's parameters follow. If the
schedule splits the rows, the C++ launcher plans and launches the fold (csrc/cuda/reduce/fold_plan.h).

`python -m benchmarks.families` shows what each family gains. To delete one, remove its function and its entry
in a table below, its header and its case in find_kernel.cuh, and its entries in params.py and params.h. Its
problems then go to a later family in the table. The last family of a table can go only if
`strided.in_place_of` takes its problems.
"""

from __future__ import annotations

from torch_reduce_ops._backends.cuda import compiled_for, cuda_launch
from torch_reduce_ops._backends.cuda.launch import launch_config
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo, divisor
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.program import SCRATCH, Program, Step
from torch_reduce_ops._core.recipe import CHUNK, Finish

from ..problem import ReduceProblem, ViewProblem
from . import strided, tuning
from .aligned_rows import cluster_rows, few_rows, long_rows, short_rows
from .columns import columns
from .misaligned_rows import many_slices_cross, shifted_rows, tiny_rows
from .narrow_columns import narrow_columns
from .params import LauncherParams, ReduceKernel, ReduceParams, Splits
from .schedule import Family, Schedule, writes_densely
from .staged_columns import staged_columns

# The families for each sort of layout, in order of preference. The last of each is general: it never refuses.
_FOR_ALIGNED_ROWS: tuple[Family, ...] = short_rows, few_rows, cluster_rows, long_rows
_FOR_MISALIGNED_ROWS: tuple[Family, ...] = tiny_rows, shifted_rows
_FOR_COLUMNS: tuple[Family, ...] = staged_columns, narrow_columns, columns


def schedule(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    """Returns the schedule of the first family that suits the problem."""
    geometry = problem.geometry
    if problem.folds_only:
        # The input already holds one partial per chunk, so only the fold runs. The launcher chooses the
        # fold's block and shared memory, so those given here are placeholders.
        return Schedule(
            ReduceKernel.FOLD,
            block=(WARP,),
            shared_bytes=0,
            split_length=CHUNK,
            groups=geometry.rows,
            rows_first=False,
        )
    if geometry.reduce_stride != 1:
        families = _FOR_COLUMNS
    elif geometry.runs == 1 and problem.aligned(
        geometry.length, geometry.inner_stride, geometry.outer_stride
    ):
        families = _FOR_ALIGNED_ROWS
    else:
        families = _FOR_MISALIGNED_ROWS
    return next(filter(None, (family(problem, gpu) for family in families)))


def launcher_params(problem: ReduceProblem, gpu: DeviceInfo, chosen: Schedule) -> LauncherParams:
    """Returns the parameters that the kernels of all families share."""
    geometry, recipe = problem.geometry, problem.recipe
    padded_length = geometry.length + chosen.padding
    splits = ceil_div(padded_length, chosen.split_length)
    fast_count = divisor(chosen.groups if chosen.rows_first else splits)
    blocks = ceil_div(splits * chosen.groups, chosen.tasks_per_block) * chosen.cluster_blocks
    span_bytes = geometry.span * problem.element_size
    result_fits_cache = (
        geometry.rows * recipe.result.itemsize <= gpu.cache_bytes * tuning.RESULT_SHARE_OF_CACHE
    )

    def jump(outer_stride: int, inner_stride: int) -> int:
        """Returns the `jump` for which a row's offset is `row * inner_stride + outer_index * jump`."""
        return outer_stride - geometry.inner * inner_stride if geometry.outer > 1 else 0

    params = ReduceParams(
        kernel=chosen.kernel,
        config=launch_config(gpu, blocks, chosen.block, chosen.shared_bytes, chosen.cluster_blocks),
        stores_plainly=writes_densely(problem) and recipe.finish is Finish.NONE,
        recipe=recipe,
        geometry=geometry,
        rows=geometry.rows,
        outer_jump=jump(geometry.outer_stride, geometry.inner_stride),
        out_outer_jump=jump(geometry.out_outer_stride, geometry.out_inner_stride),
        span_bytes=span_bytes,
        evict_first=result_fits_cache and min(problem.input_bytes, span_bytes) > gpu.cache_bytes,
        splits=Splits(chosen.split_length, splits, padded_length, chosen.rows_first, fast_count),
        inner=divisor(geometry.inner),
    )
    return LauncherParams(params, gpu.multiprocessors)


def plan(problem: ReduceProblem | ViewProblem) -> Program:
    """Returns a program of one step, over the buffers "input" and "out"."""
    if isinstance(problem, ViewProblem):
        return strided.plan(problem)
    gpu = compiled_for(problem.device)
    if not problem.folds_only and many_slices_cross(problem, gpu) and (view := strided.as_view(problem)):
        return strided.plan(view)
    chosen = schedule(problem, gpu)
    name, params, scratch_bytes = chosen.kernel.name.lower(), launcher_params(problem, gpu, chosen), 0
    partials = "input" if problem.folds_only else None

    if params.common.splits.count > 1 and not problem.folds_only:
        if view := strided.in_place_of(chosen.kernel, problem, gpu):
            return strided.plan(view)
        scratch_bytes, is_concurrent = cuda_launch("measure_fold", params, problem.device).measure()
        name, partials = f"{name} + concurrent fold" if is_concurrent else f"{name} + fold", SCRATCH
        if is_concurrent:
            # A concurrent fold runs beside the reading kernel, and adds partials as they appear. Reading the
            # first split of every row first lets it start on all rows at once.
            params = launcher_params(problem, gpu, chosen._replace(rows_first=True))
    launch = cuda_launch("reduce", (params, chosen.params), problem.device)
    return Program(name, [Step(launch, ("input", "out", partials))], scratch_bytes)
