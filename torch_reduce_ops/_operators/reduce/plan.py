"""Plans a reduction: which problems a backend is given, and which copies come before and after them.

A *problem* describes one kernel's work by dtypes and layouts alone (problem.py). A *row* is the elements that
are reduced to one result. There are four ways to plan a call, best first:

    1. The dims merge into the few that a ReduceProblem has. The results may go through a temporary.
    2. The backend's kernel for views reads the strides as they are, as a ViewProblem.
    3. The input is read where it is, in several stages (subtrees.py).
    4. The input is copied, whole or in pieces (pieces.py). A conversion by `dtype=` always takes this way.
"""

from __future__ import annotations

import math

import torch

from torch_reduce_ops._core.dims import kept_shape
from torch_reduce_ops._core.dtypes import rounds_through_float32
from torch_reduce_ops._core.geometry import dense_strides
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import Combine, Finish, Lift
from torch_reduce_ops._runtime.planner import Planner

from ..reductions import Options, Reduction, converts_first, recipe_for
from .pieces import Pieces
from .problem import ReduceProblem, ViewProblem, kept_and_reduced, view_of
from .shapes import reduced_dims
from .stages import SCRATCH_BYTES, Task, contiguous_results
from .subtrees import plan_by_subtrees

_SMALLEST_IN_STAGES_BYTES = 4 << 20
"""For a smaller input, one copy costs less than the launches of the stages."""

_LARGEST_INPUT_AS_A_VIEW_BYTES = 64 << 20
"""Up to this size, the kernel for views is used to avoid copying the results. Beyond it, vector loads win."""

# The kernel for views takes as long over a short row as over 32 elements. So it gets rows under the first
# limit only to save a launch, and only up to the second limit, where their cost equals that of the launch.
_SHORTEST_ROW_AS_A_VIEW = 12
_MOST_SHORT_ROWS_AS_A_VIEW = 1 << 17

_FEWEST_REPEATS_TO_SKIP = 1 << 22
"""If a broadcast repeats rows with this many elements in all, each row is reduced once and its result copied.

With fewer, reducing the repeats takes less time than launching the copy.
"""

_LARGEST_EXACT_IN_FLOAT32 = 2**24


def _counts_exactly(reduction: Reduction, input: Operand, length: int, out: Operand) -> bool:
    """Returns whether bools or bytes may be added as integers, since their sum as floats would not round."""
    if input.dtype.itemsize > 1 or not out.dtype.is_floating_point:
        return False
    is_a_sum = reduction.combine is Combine.ADD and reduction.finish is Finish.NONE
    largest_sum = length if input.dtype == torch.bool else 256 * length
    scratch_bytes = math.prod(out.shape) * (8 + _conversion_bytes(torch.int64, out.dtype))
    return is_a_sum and largest_sum <= _LARGEST_EXACT_IN_FLOAT32 and scratch_bytes <= SCRATCH_BYTES


def _conversion_bytes(source: torch.dtype, target: torch.dtype, drop_nan: bool = False) -> int:
    """Returns the most scratch memory that `Planner.copy` needs for each element, besides the target."""
    if source == target:
        return 0
    cleaned_bytes = source.itemsize if drop_nan or source == torch.bool else 0
    return cleaned_bytes + (4 if rounds_through_float32(source, target) else 0)


def _input_copy_layout(task: Task) -> Operand:
    """Returns the layout of a copy whose kept dims merge into one, and whose reduced dims do too.

    It stays close to the input's own order in memory, so that copying is fast.
    """
    input, dims, stride_of = task.input, task.dims, task.input.strides.__getitem__
    kept = sorted((dim for dim in range(len(input.shape)) if dim not in dims), key=stride_of)
    kept_is_faster = min(map(stride_of, kept), default=0) < min(map(stride_of, dims), default=0)
    fastest_first = [*kept, *reversed(dims)] if kept_is_faster else [*reversed(dims), *kept]
    return Operand(input.shape, dense_strides(input.shape, fastest_first), task.element, input.device)


def _out_copy_layout(task: Task) -> Operand:
    """Returns the layout of a temporary for the results, whose dims lie in the same order as the input's."""
    out, (kept, _) = task.out, kept_and_reduced(task.input, task.dims, task.out)
    out_dims = [dim for dim, size in enumerate(out.shape) if size > 1]
    input_stride = {dim: stride for dim, (_, stride, _) in zip(out_dims, kept, strict=True)}
    strides = dense_strides(out.shape, sorted(out_dims, key=input_stride.__getitem__))
    return Operand(out.shape, strides, task.written_dtype, out.device)


def _collapse(task: Task) -> tuple[ReduceProblem, Operand, Operand]:
    """Returns a problem, and the layouts that it reads and writes: the task's own, or those of copies."""
    # A copy of the results is far cheaper than one of the input. With both, any layout collapses.
    for copies_input in (task.element != task.input.dtype, True):
        for copies_out in (task.written_dtype != task.out.dtype, True):
            source = _input_copy_layout(task) if copies_input else task.input
            target = _out_copy_layout(task) if copies_out else task.out
            if problem := ReduceProblem.of(task.recipe, source, task.dims, target):
                return problem, source, target
    raise AssertionError(task)


def _is_better_as_a_view(problem: ReduceProblem, saves_a_copy_of_out: bool) -> bool:
    """Returns whether the kernel for views is faster, for a problem that needs no copy of its input."""
    geometry, stride = problem.geometry, problem.geometry.reduce_stride
    if geometry.length < _SHORTEST_ROW_AS_A_VIEW:
        return saves_a_copy_of_out and geometry.rows <= _MOST_SHORT_ROWS_AS_A_VIEW
    # Where memory runs along the rows, but with gaps, the kernels for columns would scatter their loads.
    has_gaps = stride != 1 and (geometry.inner == 1 or 1 < stride < geometry.inner_stride)
    is_small = problem.input_bytes <= _LARGEST_INPUT_AS_A_VIEW_BYTES and problem.suits_single_loads
    return has_gaps or (saves_a_copy_of_out and is_small)


def _plan_task(planner: Planner, task: Task) -> None:
    """Adds the steps of the best of the four ways."""
    input, out, converts = task.input, task.out, task.element != task.input.dtype
    problem, source, target = _collapse(task)
    copies_input, copies_out = source is not input, target is not out

    wants_view = copies_input or _is_better_as_a_view(problem, copies_out and task.out_is_contiguous)
    if wants_view and not converts and (view := view_of(input.shape, input.strides, task.dims)):
        view_problem = ViewProblem(input.device, task.recipe, view)
        # A view must not take the call away from the backend that would otherwise get it.
        if planner.selector.backend_for(view_problem) == planner.selector.backend_for(problem):
            with contiguous_results(planner, task) as results:
                planner.solve(view_problem, input=input, out=results)
            return

    if copies_input:
        is_large = problem.input_bytes >= _SMALLEST_IN_STAGES_BYTES
        if is_large and not converts and plan_by_subtrees(planner, task):
            return
        # Besides its copy, each element needs a share of its row's result of up to 8 bytes. That matters for
        # short rows.
        copy_bytes = task.element.itemsize + _conversion_bytes(input.dtype, task.element, task.drop_nan)
        most_elements = int(SCRATCH_BYTES / (copy_bytes + 8 / task.length))
        if math.prod(input.shape) > most_elements:
            Pieces(planner, task, most_elements).plan()
            return
        source = planner.copy_of(input, source.dtype, source.strides, task.drop_nan)
    if copies_out:
        target = planner.temporary(target.shape, target.dtype, target.strides)
    planner.solve(problem, input=source, out=target)
    if copies_out:
        planner.copy(out, target)


def plan_reduction(
    planner: Planner, reduction: Reduction, input: Operand, options: Options, out: Operand
) -> None:
    """Adds the steps of a call that has been checked."""
    dims = reduced_dims(reduction, len(input.shape), options.dim)
    length, element = math.prod(input.shape[dim] for dim in dims), input.dtype
    if converts_first(input.dtype, options.dtype) and not _counts_exactly(reduction, input, length, out):
        element = out.dtype
    recipe = recipe_for(reduction.steps(options.ord), element, out.dtype, length)
    # This is the input's shape without the rows that a broadcast only repeats.
    distinct = [size if dim in dims or input.strides[dim] else 1 for dim, size in enumerate(input.shape)]
    if 0 in input.shape:
        planner.fill(out, math.nan if recipe.finish is Finish.DIVIDE_BY_LENGTH else recipe.identity)
    elif math.prod(input.shape) - math.prod(distinct) >= _FEWEST_REPEATS_TO_SKIP:
        results = planner.temporary(kept_shape(distinct, dims, options.keepdim), out.dtype)
        plan_reduction(planner, reduction, input.as_strided(distinct, input.strides), options, results)
        planner.copy(out, results)
    else:
        _plan_task(planner, Task(recipe, input, dims, length, out, element, reduction.lift is Lift.DROP_NAN))
