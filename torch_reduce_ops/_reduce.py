"""Runs a reduction on real tensors: plans each kind of call once, then only launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _shortcut
from ._calls import Options, schema_options
from ._dtypes import FLOATS, INTEGER_OF_SIZE, roundable
from ._geometry import Geometry, contiguous_strides, dense_strides, reduce_geometry
from ._plan import (
    Plan,
    check_apart,
    check_storage,
    check_writable,
    checked_out,
    choose_kernel,
    keeping_plans,
    signature,
)
from ._preference import current_preference
from ._problem import Finish, Lift, Recipe, ReduceProblem
from ._reductions import OPERATORS, converts_first, recipe_for
from ._shapes import Operand, Signature, reduced_shape

Run = Callable[[torch.Tensor, torch.Tensor], None]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes in a dtype that torch can copy and fill as they are."""
    return tensor.detach() if tensor.dtype in FLOATS else tensor.view(INTEGER_OF_SIZE[tensor.itemsize])


def _filling(recipe: Recipe) -> Run:
    value = math.nan if recipe.finish is Finish.DIVIDE_BY_LENGTH else recipe.identity

    def run(input: torch.Tensor, out: torch.Tensor) -> None:
        if out.numel():
            _plain(out).fill_(value)

    return run


def _from_a_copy(run: Run, strides: Sequence[int], dtype: torch.dtype, drop_nan: bool) -> Run:
    def copy_and_run(input: torch.Tensor, out: torch.Tensor) -> None:
        source = input.detach()
        copy = source.new_empty_strided(source.shape, strides, dtype=dtype)
        if dtype == source.dtype:
            _plain(copy).copy_(_plain(source))
        elif source.dtype == torch.bool:
            copy.copy_(_plain(source) != 0)
        else:
            copy.copy_(roundable(source.masked_fill(source.isnan(), 0) if drop_nan else source, dtype))
        run(copy, out)

    return copy_and_run


def _through_a_temporary(run: Run, strides: Sequence[int], dtype: torch.dtype) -> Run:
    def run_and_copy(input: torch.Tensor, out: torch.Tensor) -> None:
        temporary = out.new_empty_strided(out.shape, strides, dtype=dtype)
        run(input, temporary)
        _plain(out).copy_(temporary)

    return run_and_copy


@keeping_plans
def plan_reduction(
    name: str,
    input: Signature,
    dim: int | tuple[int, ...] | None,
    keepdim: bool,
    dtype: torch.dtype | None,
    ord: float,
    out: Signature | None,
    preference: str,
) -> Plan:
    reduction = OPERATORS[name]
    shape, strides, source, device, misalignment = input
    inputs = (Operand(shape, strides, source, device),)
    result_dtype = reduction.result_dtype(source, dtype)
    dims, result_shape = reduced_shape(reduction, shape, dim, keepdim, ord)
    result = Operand(result_shape, contiguous_strides(result_shape), result_dtype, device)
    if out is not None:
        result = checked_out(name, out, result)

    length = math.prod(shape[each] for each in dims)
    copies_input = converts_first(source, dtype)
    element = result_dtype if copies_input else source
    recipe = recipe_for(reduction.steps(ord), element, result_dtype, length)
    if 0 in shape:
        # No kernel runs, but an override is checked as for any other call.
        problem = ReduceProblem(device, recipe, Geometry(1, 1, 1, 0, 0, 1, 0, 0, 1, 0), 0, 0)
        return Plan(
            inputs, result, _filling(recipe), problem, choose_kernel(problem, preference)[0], "none (empty)"
        )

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
    out_misalignment = 0 if out is None or copies_out else out[4]
    problem = ReduceProblem(device, recipe, geometry, 0 if copies_input else misalignment, out_misalignment)
    backend, (kernel, run, native) = choose_kernel(problem, preference)
    if copies_input:
        run = _from_a_copy(run, copy_strides, element, reduction.lift is Lift.DROP_NAN)
        kernel += ", from a copy of the input"
    if copies_out:
        run = _through_a_temporary(run, temporary_strides, recipe.result)
        kernel += ", through a copy of the result"
    direct = out is None and not copies_input and not copies_out
    options = schema_options(reduction, Options(dim, keepdim, dtype, ord))
    shortcut = _shortcut.remember(name, [input], options, preference, native if direct else None, result)
    return Plan(inputs, result, run, problem, backend, kernel, shortcut)


def checked_plan(
    name: str,
    input: torch.Tensor,
    dim: int | list[int] | None,
    keepdim: bool,
    dtype: torch.dtype | None,
    ord: float,
    out: torch.Tensor | None,
) -> Plan:
    dims = tuple(dim) if isinstance(dim, list) else dim
    written = None if out is None else signature(out)
    plan = plan_reduction(name, signature(input), dims, keepdim, dtype, ord, written, current_preference())
    check_storage(name, input, plan.spans[0])
    if out is not None:
        check_storage(name, out, plan.spans[1])
        check_apart(name, input, out)
        check_writable(name, out)
    return plan


def run_reduction(name: str, input: torch.Tensor, *options: Any) -> torch.Tensor | None:
    return checked_plan(name, input, *options).execute(input, out=options[-1])
