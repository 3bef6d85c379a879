"""Collapses a reduction's layout to a problem. Failing that, reads it as a view, in stages or copied."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dims import kept_shape
from torch_reduce_ops._core.dtypes import copy_into, copy_overhead, plain
from torch_reduce_ops._core.geometry import dense_strides
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import Combine, Finish, Lift, Recipe
from torch_reduce_ops._runtime.rules import Chooser

from ..reductions import Options, Reduction, converts_first, recipe_for
from .copies import converts_out, from_a_copy, into_any_layout, is_direct, repeating, through_a_temporary
from .pieces import in_pieces
from .problem import Geometry, ReduceProblem, ViewProblem, reduce_geometry, view_of
from .shapes import reduced_dims
from .stages import SCRATCH_BYTES, Run, Stages
from .subtrees import by_subtrees

_SMALLEST_IN_STAGES_BYTES = 4 << 20
"""Below this, one copy costs less than the stages' launches."""

_LARGEST_TO_SAVE_A_LAUNCH_BYTES = 64 << 20
"""Past this, wider loads gain more than a copy of the result costs."""

_SHORTEST_AS_A_VIEW = 12
_MOST_SHORT_ROWS_AS_A_VIEW = 1 << 17
"""The kernel for views takes as long over a short row as over 32 elements. So many cost about a launch."""

_FEWEST_REPEATS_TO_SKIP = 1 << 22
"""Elements in rows that are broadcast from another. Fewer are reduced sooner than a copy would start."""

_EXACT_IN_FLOAT32 = 2**24


def _filling(recipe: Recipe) -> Run:
    value = math.nan if recipe.finish is Finish.DIVIDE_BY_LENGTH else recipe.identity

    def run(input: torch.Tensor, out: torch.Tensor) -> None:
        if out.numel():
            plain(out).fill_(value)

    return run


def _counts_exactly(reduction: Reduction, input: Operand, length: int, result: Operand) -> bool:
    """Whether no sum of these bytes as floats would round, so that they may be added as integers."""
    adds = reduction.combine is Combine.ADD and reduction.finish is Finish.NONE
    largest = 1 if input.dtype == torch.bool else 256
    fits = largest * length <= _EXACT_IN_FLOAT32 and 8 * math.prod(result.shape) <= SCRATCH_BYTES
    return adds and input.dtype.itemsize == 1 and result.dtype.is_floating_point and fits


def _in_stages(
    stages: Stages, input: Operand, dims: Sequence[int], result: Operand, element: torch.dtype, drop_nan: bool
) -> Kernel | None:
    """None if the input may as well be copied whole."""
    elements, recipe = math.prod(input.shape), stages.recipe
    # Dims of size 1 are left out, so that it does not matter whether the result keeps them.
    every = [*enumerate(zip(input.shape, input.strides, strict=True))]
    kept, reduced = (
        [dim for at, dim in every if dim[0] > 1 and (at in dims) == each] for each in (False, True)
    )
    out_strides = [stride for size, stride in zip(result.shape, result.strides, strict=True) if size > 1]
    if element == input.dtype and elements * element.itemsize >= _SMALLEST_IN_STAGES_BYTES:
        out_misalignment = result.misalignment * is_direct(recipe, result)
        if kernel := by_subtrees(stages, kept, reduced, input.misalignment, out_misalignment):
            return into_any_layout(kernel, recipe, result)
    # Besides the copy: what a conversion makes on the way, and a short row's share of its result.
    each_bytes = element.itemsize + copy_overhead(input.dtype, element, drop_nan) + 8 / stages.length
    if elements * each_bytes <= SCRATCH_BYTES:
        return None
    with_out = [(*dim, stride) for dim, stride in zip(kept, out_strides, strict=True)]
    copy = partial(copy_into, drop_nan=drop_nan)
    return in_pieces(stages, with_out, reduced, element, copy, int(SCRATCH_BYTES / each_bytes))


def _is_better_as_a_view(problem: ReduceProblem, only_reorders_out: bool) -> bool:
    """Of a problem that needs no copy of the input."""
    g = problem.geometry
    # Memory runs along the rows, with gaps. Kernels for columns would scatter their loads.
    stepped = g.reduce_stride != 1 and (g.inner == 1 or 1 < g.reduce_stride < g.inner_stride)
    small = problem.input_bytes <= _LARGEST_TO_SAVE_A_LAUNCH_BYTES and problem.suits_single_loads
    if g.length < _SHORTEST_AS_A_VIEW:
        return only_reorders_out and g.rows <= _MOST_SHORT_ROWS_AS_A_VIEW
    return stepped or (only_reorders_out and small)


def plan_reduction(
    reduction: Reduction, input: Operand, options: Options, result: Operand, choose: Chooser
) -> Kernel:
    shape, strides, source, device, misalignment = input[:5]
    (dim, keepdim, dtype, ord), (result_shape, _, result_dtype, _, _) = options, result[:5]
    dims = reduced_dims(reduction, len(shape), dim)
    length = math.prod(shape[each] for each in dims)
    copies_input = converts_first(source, dtype) and not _counts_exactly(reduction, input, length, result)
    element = result_dtype if copies_input else source
    recipe = recipe_for(reduction.steps(ord), element, result_dtype, length)
    if 0 in shape:
        # No kernel runs, but an override is checked as for any other call.
        choose(ReduceProblem(device, recipe, Geometry(1, 1, 1, 0, 0, 1, 0, 0, 1, 0), 0, 0))
        return Kernel("none (empty)", _filling(recipe))

    once = tuple(size if at in dims or strides[at] else 1 for at, size in enumerate(shape))
    if math.prod(shape) - math.prod(once) >= _FEWEST_REPEATS_TO_SKIP:
        few = Operand.contiguous(kept_shape(once, dims, keepdim), result_dtype, device)
        return repeating(
            plan_reduction(reduction, input._replace(shape=once), options, few, choose), once, few
        )

    # Kept dims, from the input's fastest; then where each is in the result.
    kept = sorted((each for each in range(len(shape)) if each not in dims), key=lambda each: strides[each])
    places = [each if keepdim else each - sum(other < each for other in dims) for each in kept]

    def temporary_strides() -> Sequence[int]:
        return dense_strides(result_shape, [*places, *(dims if keepdim else ())])

    def copy_strides() -> Sequence[int]:
        groups = sorted(
            [kept[::-1], list(dims)], key=lambda group: -min((strides[d] for d in group), default=0)
        )
        return dense_strides(shape, reversed(groups[0] + groups[1]))

    def geometry_of(copies_input: bool, copies_out: bool) -> Geometry | None:
        read = copy_strides() if copies_input else strides
        written = temporary_strides() if copies_out else result.strides
        kept_dims = [
            (shape[each], read[each], written[place]) for each, place in zip(kept, places, strict=True)
        ]
        any_order = not recipe.ordered and not recipe.indexed
        return reduce_geometry(kept_dims, [(shape[each], read[each]) for each in dims], any_order)

    # A copy of the result is far cheaper than one of the input; with both, any layout collapses.
    copies_input, copies_out, geometry = next(
        (read, written, geometry)
        for read in (copies_input, True)
        for written in (converts_out(recipe, result), True)
        if (geometry := geometry_of(read, written))
    )
    misalignments = 0 if copies_input else misalignment, 0 if copies_out else result.misalignment
    problem = ReduceProblem(device, recipe, geometry, *misalignments)
    only_reorders_out = copies_out and is_direct(recipe, result)
    wants_view = element == source and (copies_input or _is_better_as_a_view(problem, only_reorders_out))
    if wants_view and (view := view_of(shape, strides, dims)):
        as_view = ViewProblem(device, recipe, view)
        if choose.backend_for(as_view) == choose.backend_for(problem):
            return into_any_layout(choose(as_view), recipe, result)
    drop_nan = reduction.lift is Lift.DROP_NAN
    if copies_input and (
        staged := _in_stages(Stages(device, choose, recipe, length), input, dims, result, element, drop_nan)
    ):
        return staged
    kernel = choose(problem)
    if copies_input:
        run = from_a_copy(kernel.run, copy_strides(), element, drop_nan)
        kernel = Kernel(f"{kernel.name}, from a copy of the input", run)
    return through_a_temporary(kernel, temporary_strides(), recipe.result) if copies_out else kernel
