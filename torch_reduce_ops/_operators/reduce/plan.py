"""Plans a reduction: which problems a backend is given, and which copies come before and after them.

These are the ways, best first:

1. The layout collapses to a ReduceProblem, if need be with the results going through a temporary.
2. The backend reads the layout as it is, as a ViewProblem.
3. The input is read in place, in several stages (subtrees.py).
4. The input is copied, whole or in pieces (pieces.py). A conversion by `dtype=` always takes this way.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from torch_reduce_ops._core.dims import kept_shape
from torch_reduce_ops._core.dtypes import rounds_through_float32
from torch_reduce_ops._core.geometry import dense_strides
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import Combine, Finish, Lift, Recipe
from torch_reduce_ops._runtime.planner import Planner

from ..reductions import Options, Reduction, converts_first, recipe_for
from .pieces import Pieces
from .problem import ReduceProblem, ViewProblem, view_of
from .shapes import reduced_dims
from .stages import SCRATCH_BYTES, contiguous_results, takes_contiguous_results, written_dtype
from .subtrees import plan_by_subtrees

_SMALLEST_IN_STAGES_BYTES = 4 << 20
"""For a smaller input, one copy costs less than the launches of the stages."""

_LARGEST_TO_SAVE_A_LAUNCH_BYTES = 64 << 20
"""For a larger input, wide loads gain more than a copy of the results costs."""

# The kernel for views takes as long over a short row as over 32 elements. That many short rows cost it about
# as much as a launch does.
_SHORTEST_ROW_AS_A_VIEW = 12
_MOST_SHORT_ROWS_AS_A_VIEW = 1 << 17

_FEWEST_REPEATS_TO_SKIP = 1 << 22
"""Elements in rows that a broadcast repeats. Fewer are reduced sooner than a copy of the results starts."""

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


def _input_copy_layout(input: Operand, dims: Sequence[int], dtype: torch.dtype) -> Operand:
    """Returns the layout of a copy whose kept dims merge into one, and whose reduced dims do too.

    It stays close to the input's own order in memory, so that copying is fast.
    """
    stride_of = input.strides.__getitem__
    kept = sorted((dim for dim in range(len(input.shape)) if dim not in dims), key=stride_of)
    if min(map(stride_of, kept), default=0) < min(map(stride_of, dims), default=0):
        fastest_first = [*kept, *reversed(dims)]
    else:
        fastest_first = [*reversed(dims), *kept]
    return Operand(input.shape, dense_strides(input.shape, fastest_first), dtype, input.device)


def _out_copy_layout(input: Operand, dims: Sequence[int], out: Operand, dtype: torch.dtype) -> Operand:
    """Returns the layout of a temporary for the results, whose dims lie in the same order as the input's."""
    kept_strides = [
        input.strides[dim] for dim, size in enumerate(input.shape) if size > 1 and dim not in dims
    ]
    out_dims = [dim for dim, size in enumerate(out.shape) if size > 1]
    fastest_first = [dim for _, dim in sorted(zip(kept_strides, out_dims, strict=True))]
    return Operand(out.shape, dense_strides(out.shape, fastest_first), dtype, out.device)


def _is_better_as_a_view(problem: ReduceProblem, saves_a_copy_of_out: bool) -> bool:
    """Returns whether the kernel for views is faster, for a problem that needs no copy of its input."""
    geometry = problem.geometry
    if geometry.length < _SHORTEST_ROW_AS_A_VIEW:
        return saves_a_copy_of_out and geometry.rows <= _MOST_SHORT_ROWS_AS_A_VIEW
    # Where memory runs along the rows, but with gaps, the kernels for columns would scatter their loads.
    has_gaps = geometry.reduce_stride != 1 and (
        geometry.inner == 1 or 1 < geometry.reduce_stride < geometry.inner_stride
    )
    is_small = problem.input_bytes <= _LARGEST_TO_SAVE_A_LAUNCH_BYTES and problem.suits_single_loads
    return has_gaps or (saves_a_copy_of_out and is_small)


def _plan_layout(
    planner: Planner,
    recipe: Recipe,
    input: Operand,
    dims: Sequence[int],
    out: Operand,
    element: torch.dtype,
    drop_nan: bool,
) -> None:
    """Takes the best of the four ways, for an input that is not empty. The kernel must read `element`s."""
    converts, result_dtype = element != input.dtype, written_dtype(recipe, out)
    source, target = input, out
    problem = None if converts or result_dtype != out.dtype else ReduceProblem.of(recipe, input, dims, out)
    if problem is None:
        # A copy of the results is far cheaper than one of the input. With both, any layout collapses.
        input_copy = _input_copy_layout(input, dims, element)
        out_copy = _out_copy_layout(input, dims, out, result_dtype)
        sources = [input_copy] if converts else [input, input_copy]
        targets = [out, out_copy] if result_dtype == out.dtype else [out_copy]
        for source, target in itertools.product(sources, targets):
            if problem := ReduceProblem.of(recipe, source, dims, target):
                break
    assert problem is not None
    copies_input, copies_out = source is not input, target is not out

    saves_a_copy_of_out = copies_out and takes_contiguous_results(recipe, out)
    wants_view = not converts and (copies_input or _is_better_as_a_view(problem, saves_a_copy_of_out))
    if wants_view and (view := view_of(input.shape, input.strides, dims)):
        view_problem = ViewProblem(input.device, recipe, view)
        if planner.selector.backend_for(view_problem) == planner.selector.backend_for(problem):
            with contiguous_results(planner, recipe, out) as results:
                planner.solve(view_problem, input=input, out=results)
            return

    if copies_input:
        is_large = problem.input_bytes >= _SMALLEST_IN_STAGES_BYTES
        if is_large and not converts and plan_by_subtrees(planner, recipe, input, dims, out):
            return
        # The last term is an element's share of its row's result, which matters for short rows.
        bytes_per_element = (
            element.itemsize + _conversion_bytes(input.dtype, element, drop_nan) + 8 / problem.geometry.length
        )
        most_elements = int(SCRATCH_BYTES / bytes_per_element)
        if math.prod(input.shape) > most_elements:
            Pieces(planner, recipe, input, dims, out, element, drop_nan, most_elements).plan()
            return
        source = planner.copy_of(input, element, source.strides, drop_nan)
    if copies_out:
        target = planner.temporary(out.shape, result_dtype, target.strides)
    planner.solve(problem, input=source, out=target)
    if copies_out:
        planner.copy(out, target)


def plan_reduction(
    planner: Planner, reduction: Reduction, input: Operand, options: Options, out: Operand
) -> None:
    """Adds the steps of a call that has been checked."""
    dims = reduced_dims(reduction, len(input.shape), options.dim)
    length = math.prod(input.shape[dim] for dim in dims)
    converts = converts_first(input.dtype, options.dtype) and not _counts_exactly(
        reduction, input, length, out
    )
    element = out.dtype if converts else input.dtype
    recipe = recipe_for(reduction.steps(options.ord), element, out.dtype, length)
    if 0 in input.shape:
        planner.fill(out, math.nan if recipe.finish is Finish.DIVIDE_BY_LENGTH else recipe.identity)
        return

    # Rows that a broadcast repeats are reduced once, and their results are then broadcast.
    distinct = [size if dim in dims or input.strides[dim] else 1 for dim, size in enumerate(input.shape)]
    if math.prod(input.shape) - math.prod(distinct) >= _FEWEST_REPEATS_TO_SKIP:
        results = planner.temporary(kept_shape(distinct, dims, options.keepdim), out.dtype)
        plan_reduction(planner, reduction, input.as_strided(distinct, input.strides), options, results)
        planner.copy(out, results)
    else:
        _plan_layout(planner, recipe, input, dims, out, element, drop_nan=reduction.lift is Lift.DROP_NAN)
