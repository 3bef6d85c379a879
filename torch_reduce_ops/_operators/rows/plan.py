"""Lays a row operator's tensors out as rows, with a copy of each one that does not lie so."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dtypes import roundable, widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, collapse
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.rules import Planner

from .problem import NORMS, VARIANCES, Formula, Places, Reduction, Rows, RowsProblem


class RowCall(NamedTuple):
    """What a call asks for, whichever schema it came by."""

    formula: Formula
    dims: tuple[int, ...]
    element: torch.dtype  # The input is converted to this first.
    option: float = 0  # A norm's eps, or a variance's correction.
    ignore_index: int = 0
    backward: bool = False
    reduction: Reduction = Reduction.NONE


def _row_stride(operand: Operand, order: Sequence[int], kept: int) -> int | None:
    """None unless each row is contiguous, and they are evenly spaced."""
    dims = [(operand.shape[dim], operand.strides[dim]) for dim in order]
    rows, row = collapse(dims[:kept]), collapse(dims[kept:])
    if len(rows) > 1 or [stride for _, stride in row] not in ([], [1]):
        return None
    return rows[0][1] if rows else 0


def _inner(call: RowCall, input: Operand) -> int:
    """How many columns lie side by side, if the rows are the columns of a contiguous input. Else 1."""
    rank, dims = len(input.shape), call.dims
    adjacent = dims and list(dims) == list(range(dims[0], dims[-1] + 1))
    if call.formula in NORMS or not (
        adjacent and input.dtype == call.element and input.dense_in(range(rank)[::-1])
    ):
        return 1
    return math.prod(input.shape[dims[-1] + 1 :]) if math.prod(input.shape[dim] for dim in dims) > 1 else 1


def _in_whole_vectors(rows: Rows) -> bool:
    return rows.length * min(rows.element.itemsize, rows.result.itemsize) % VECTOR_BYTES == 0


def _is_dense(operand: Operand, order: Sequence[int]) -> bool:
    return operand.dense_in(order[::-1]) and not operand.misalignment


def _fill(rows: Rows, *tensors: Tensor) -> None:
    """With the results for empty rows, or for none."""
    *_, out, parameter_grads = rows.places.find(tensors)
    loss = math.nan if rows.reduction is Reduction.MEAN else 0
    out.detach().fill_(
        {Formula.LOGSUMEXP: -math.inf, Formula.CROSS_ENTROPY: loss}.get(rows.formula, math.nan)
    )
    if parameter_grads is not None:
        parameter_grads.detach().zero_()


def _with_copies(
    run: Callable[..., None], copies: Mapping[int, tuple[Sequence[int], torch.dtype]], inputs: int
) -> Callable[..., None]:
    """Each of those tensors is replaced by a dense one of that dtype, with its dims in that order."""

    def copy_and_run(*tensors: Any) -> None:
        given = {place: tensors[place].detach().permute(order) for place, (order, _) in copies.items()}
        dense = {place: each.new_empty(each.shape, dtype=copies[place][1]) for place, each in given.items()}
        for place, each in dense.items():
            if place < inputs:
                each.copy_(roundable(given[place], each.dtype))
        run(*(dense.get(place, each) for place, each in enumerate(tensors)))
        for place, each in dense.items():
            if place >= inputs:
                given[place].copy_(each)

    return copy_and_run


def transposing(plan: Planner, problem: RowsProblem) -> Kernel:
    """For columns that a backend has no kernel for: `plan`'s runs on copies in which they are rows."""
    rows, places = problem.rows, problem.rows.places
    shape = rows.count // rows.inner, rows.length, rows.inner
    dense = rows._replace(inner=1, input_stride=rows.length, grad_stride=rows.length)
    kernel = plan(RowsProblem(problem.device, dense, _in_whole_vectors(rows)))
    dtypes = {"input": rows.element, "grad": rows.element}
    if not rows.one_result_each:
        dtypes["out"] = rows.result
    copied = {name: place for name in dtypes if (place := getattr(places, name)) >= 0}
    copies = {place: ((0, 2, 1), dtypes[name]) for name, place in copied.items()}
    run = _with_copies(kernel.run, copies, places.out)
    return Kernel(
        f"{kernel.name}, with a copy of {' and '.join(copied)}",
        lambda *tensors: run(
            *(each.detach().view(shape) if at in copies else each for at, each in enumerate(tensors))
        ),
    )


def reducing(plan: Planner, problem: RowsProblem) -> Kernel:
    """For a sum or mean of losses that a backend has no kernel for: `plan`'s gives each row's."""
    rows, wide = problem.rows, widened(problem.rows.element)
    kernel = plan(problem._replace(rows=rows._replace(reduction=Reduction.NONE, result=wide)))

    def run(input: Tensor, target: Tensor, out: Tensor) -> None:
        losses = out.new_empty(rows.count, dtype=wide)
        kernel.run(input, target, losses)
        total = torch.ops.redux.sum.default(losses)
        if rows.reduction is Reduction.MEAN:
            total = total / torch.ops.redux.sum.default(target != rows.ignore_index)
        out.copy_(total)

    return Kernel(kernel.name, run)


def plan_rows(
    call: RowCall,
    inputs: Mapping[str, Operand | None],
    results: Mapping[str, Operand | None],
    choose: Planner,
) -> Kernel:
    """The tensors are in the order of the kernel's arguments, under their names in Places."""
    operands = {name: each for name, each in {**inputs, **results}.items() if each}
    places = Places(**{name: place for place, name in enumerate([*inputs, *results]) if name in operands})
    shape, device = operands["input"].shape, operands["input"].device
    kept = [dim for dim in range(len(shape)) if dim not in call.dims]
    count, length = (math.prod(shape[dim] for dim in dims) for dims in (kept, call.dims))
    wide, constant = (
        widened(call.element),
        max(length - call.option, 0.0) if call.formula in VARIANCES else call.option,
    )
    rows = Rows(
        call.formula,
        call.backward,
        call.element,
        operands["out"].dtype,
        wide,
        wide,
        count,
        length,
        0,
        0,
        float(constant),
        call.ignore_index,
        _inner(call, operands["input"]),
        places,
        call.reduction,
        *(shape[-3:-1] if call.formula is Formula.GROUP_NORM else ()),
    )

    copies: dict[int, tuple[Sequence[int], torch.dtype]] = {}
    copied, aligned = [], _in_whole_vectors(rows)
    for name, operand in operands.items():
        like_input = name in ("input", "grad") or (name == "out" and not rows.one_result_each)
        order = [*kept, *call.dims] if like_input and rows.inner == 1 else list(range(len(operand.shape)))
        if name in ("input", "grad") and rows.inner > 1:
            dtype, fits = call.element, operand.dtype == call.element and operand.dense_in(order[::-1])
        elif name in ("input", "grad"):
            dtype, stride = call.element, _row_stride(operand, order, len(kept))
            fits = stride is not None and operand.dtype == dtype
            stride = stride if fits and stride is not None else length
            rows = rows._replace(**{f"{name}_stride": stride})  # type: ignore[arg-type]
            aligned &= stride * dtype.itemsize % VECTOR_BYTES == 0 and not (fits and operand.misalignment)
        else:
            dtype = {"target": torch.int64, "row_grad": wide}.get(name, operand.dtype)
            if name in ("weight", "bias"):
                dtype = dtype if dtype == call.element else wide
                rows = rows._replace(**{name: dtype})  # type: ignore[arg-type]
            fits = operand.dtype == dtype and _is_dense(operand, order)
        if not fits:
            copies[getattr(places, name)] = order, dtype
            copied.append(name)

    if not count * length:  # No kernel runs, but an override is checked as for any other call.
        choose(RowsProblem(device, rows._replace(count=1, length=1, inner=1, groups=1, channels=1), False))
        return Kernel("none (empty)", partial(_fill, rows))
    kernel = choose(RowsProblem(device, rows, aligned))
    if not copies:
        return kernel
    return Kernel(
        f"{kernel.name}, with a copy of {' and '.join(copied)}", _with_copies(kernel.run, copies, len(inputs))
    )
