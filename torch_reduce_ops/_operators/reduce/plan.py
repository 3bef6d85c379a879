"""Collapses a reduction's layout to a problem, with a copy of the input or the result where it must."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dtypes import copy_of, plain
from torch_reduce_ops._core.geometry import dense_strides
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import Finish, Lift, Recipe
from torch_reduce_ops._runtime.rules import Planner

from ..reductions import Options, Reduction, converts_first, recipe_for
from .problem import Geometry, ReduceProblem, reduce_geometry
from .shapes import reduced_dims

Run = Callable[[torch.Tensor, torch.Tensor], None]


def _filling(recipe: Recipe) -> Run:
    value = math.nan if recipe.finish is Finish.DIVIDE_BY_LENGTH else recipe.identity

    def run(input: torch.Tensor, out: torch.Tensor) -> None:
        if out.numel():
            plain(out).fill_(value)

    return run


def _from_a_copy(run: Run, strides: Sequence[int], dtype: torch.dtype, drop_nan: bool) -> Run:
    def copy_and_run(input: torch.Tensor, out: torch.Tensor) -> None:
        run(copy_of(input, strides, dtype, drop_nan), out)

    return copy_and_run


def _through_a_temporary(run: Run, strides: Sequence[int], dtype: torch.dtype) -> Run:
    def run_and_copy(input: torch.Tensor, out: torch.Tensor) -> None:
        temporary = out.new_empty_strided(out.shape, strides, dtype=dtype)
        run(input, temporary)
        plain(out).copy_(temporary)

    return run_and_copy


def plan_reduction(
    reduction: Reduction, input: Operand, options: Options, result: Operand, choose: Planner
) -> Kernel:
    shape, strides, source, device, misalignment = input
    (dim, keepdim, dtype, ord), (result_shape, _, result_dtype, _, _) = options, result
    dims = reduced_dims(reduction, len(shape), dim)
    length = math.prod(shape[each] for each in dims)
    copies_input = converts_first(source, dtype)
    element = result_dtype if copies_input else source
    recipe = recipe_for(reduction.steps(ord), element, result_dtype, length)
    if 0 in shape:
        # No kernel runs, but an override is checked as for any other call.
        choose(ReduceProblem(device, recipe, Geometry(1, 1, 1, 0, 0, 1, 0, 0, 1, 0), 0, 0))
        return Kernel("none (empty)", _filling(recipe))

    # Kept dims, from the input's fastest; then where each is in the result.
    kept = sorted((each for each in range(len(shape)) if each not in dims), key=lambda each: strides[each])
    places = [each if keepdim else each - sum(other < each for other in dims) for each in kept]
    temporary_strides = dense_strides(result_shape, [*places, *(dims if keepdim else ())])
    row_first = sorted(
        [kept[::-1], list(dims)], key=lambda group: -min((strides[d] for d in group), default=0)
    )
    copy_strides = dense_strides(shape, reversed(row_first[0] + row_first[1]))

    def geometry_of(copies_input: bool, copies_out: bool) -> Geometry | None:
        read = copy_strides if copies_input else strides
        written = temporary_strides if copies_out else result.strides
        kept_dims = [
            (shape[each], read[each], written[place]) for each, place in zip(kept, places, strict=True)
        ]
        any_order = not recipe.ordered and not recipe.indexed
        return reduce_geometry(kept_dims, [(shape[each], read[each]) for each in dims], any_order)

    # A copy of the result is far cheaper than one of the input; with both, any layout collapses.
    converts_out = recipe.result.itemsize != result_dtype.itemsize
    copies_input, copies_out, geometry = next(
        (read, written, geometry)
        for read in (copies_input, True)
        for written in (converts_out, True)
        if (geometry := geometry_of(read, written))
    )
    misalignments = 0 if copies_input else misalignment, 0 if copies_out else result.misalignment
    kernel = choose(ReduceProblem(device, recipe, geometry, *misalignments))
    if copies_input:
        run = _from_a_copy(kernel.run, copy_strides, element, reduction.lift is Lift.DROP_NAN)
        kernel = Kernel(f"{kernel.name}, from a copy of the input", run)
    if copies_out:
        run = _through_a_temporary(kernel.run, temporary_strides, recipe.result)
        kernel = Kernel(f"{kernel.name}, through a copy of the result", run)
    return kernel
