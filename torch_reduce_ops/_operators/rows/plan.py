"""Plans a call of any row operator: describes its tensors as rows, and copies those that kernels cannot use.

A row is a set of elements that are reduced together. Planning sees each tensor as an Operand, which is a
layout with no data. It hands a backend a problem, which describes the kernel's work (problem.py).

A kernel reads `input` and `grad` without a copy if each row is contiguous and the rows are evenly spaced. The
backends `cuda` and `cpu` also read rows that are the columns of a contiguous tensor.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, collapse
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.planner import Planner

from .problem import (
    BUFFERS,
    CUDA_MAX_INNER,
    NORMS,
    PARAMETERS,
    VARIANCES,
    Formula,
    Reduction,
    Rows,
    RowsProblem,
)


class RowCall(NamedTuple):
    """The options of a call, in one form for all the row operators."""

    formula: Formula
    dims: tuple[int, ...]  # Those that make up a row, in ascending order.
    element: torch.dtype  # The input is converted to this first.
    eps_or_correction: float = 0  # A norm's eps, or a variance's correction.
    ignore_index: int = 0
    backward: bool = False
    reduction: Reduction = Reduction.NONE


def _is_contiguous(operand: Operand) -> bool:
    return operand.dense_in(range(len(operand.shape))[::-1])


def _row_stride(operand: Operand, kept_rank: int) -> int | None:
    """Returns the step between rows, or None unless they are contiguous and evenly spaced.

    The first `kept_rank` dims number the rows, and the others make up a row.
    """
    dims = list(zip(operand.shape, operand.strides, strict=True))
    across_rows, within_row = collapse(dims[:kept_rank]), collapse(dims[kept_rank:])
    if len(across_rows) > 1 or [stride for _, stride in within_row] not in ([], [1]):
        return None
    return across_rows[0][1] if across_rows else 0


def _inner(call: RowCall, input: Operand, length: int) -> int:
    """Returns how many rows lie side by side as the columns of a contiguous input, or 1 if they do not.

    For example, a softmax over dim 1 of a contiguous (2, 3, 4, 5) input has rows of length 3, and 20 of them
    lie side by side.
    """
    if call.formula in NORMS or length <= 1 or input.dtype != call.element or not _is_contiguous(input):
        return 1
    dims_are_adjacent = call.dims[-1] - call.dims[0] + 1 == len(call.dims)
    return math.prod(input.shape[call.dims[-1] + 1 :]) if dims_are_adjacent else 1


def _reads_columns(backend: str | None, rows: Rows) -> bool:
    """Returns whether this backend can read rows that lie as columns, with no transposed copy."""
    if backend == "cuda":
        return rows.have_a_cuda_kernel and rows.inner <= CUDA_MAX_INNER
    return backend == "cpu"


def _describe(call: RowCall, tensors: Mapping[str, Operand]) -> Rows:
    """Returns the call's Rows, except for their strides, which depend on what is copied."""
    shape = tensors["input"].shape
    length = math.prod(shape[dim] for dim in call.dims)
    eps_or_divisor = call.eps_or_correction
    if call.formula in VARIANCES:
        eps_or_divisor = max(length - call.eps_or_correction, 0.0)
    groups, channels = shape[-3:-1] if call.formula is Formula.GROUP_NORM else (1, 1)

    def parameter_dtype(name: str) -> torch.dtype:
        has_input_dtype = name in tensors and tensors[name].dtype == call.element
        return call.element if has_input_dtype else widened(call.element)

    return Rows(
        formula=call.formula,
        backward=call.backward,
        element=call.element,
        result=tensors["out"].dtype,
        weight=parameter_dtype("weight"),
        bias=parameter_dtype("bias"),
        count=math.prod(size for dim, size in enumerate(shape) if dim not in call.dims),
        length=length,
        input_stride=0,
        grad_stride=0,
        eps_or_divisor=float(eps_or_divisor),
        ignore_index=call.ignore_index,
        inner=_inner(call, tensors["input"], length),
        parameter_grads=len(PARAMETERS[call.formula]) if "parameter_grads" in tensors else 0,
        reduction=call.reduction,
        groups=groups,
        channels=channels,
    )


def _lay_out(
    rows: Rows, dims: tuple[int, ...], tensors: Mapping[str, Operand]
) -> tuple[RowsProblem, dict[str, tuple[Operand, torch.dtype]]]:
    """Returns the problem, and the tensors that must be replaced by contiguous copies.

    The dict maps each such tensor's name to a view of it with its dims in the copy's order, and to the dtype
    of the copy.
    """
    input = tensors["input"]
    kept_dims = [dim for dim in range(len(input.shape)) if dim not in dims]
    kernel_dtypes, copies = rows.dtypes, {}
    strides = {"input": 0, "grad": 0}  # Only these two may have gaps between their rows, or be misaligned.
    aligned = rows.length * min(rows.element.itemsize, rows.result.itemsize) % VECTOR_BYTES == 0
    for name, operand in tensors.items():
        if rows.inner == 1 and (name in strides or (name == "out" and rows.writes_rows)):
            operand = operand.permute([*kept_dims, *dims])
        dtype = kernel_dtypes[name]
        usable_as_is = operand.dtype == dtype
        if name not in strides:
            usable_as_is = usable_as_is and _is_contiguous(operand) and not operand.misalignment
        elif rows.inner > 1:
            usable_as_is = usable_as_is and _is_contiguous(operand)
        elif usable_as_is and (stride := _row_stride(operand, len(kept_dims))) is not None:
            strides[name] = stride
            aligned = aligned and not operand.misalignment and stride * dtype.itemsize % VECTOR_BYTES == 0
        else:
            usable_as_is, strides[name] = False, rows.length
        if not usable_as_is:
            copies[name] = operand, dtype
    rows = rows._replace(input_stride=strides["input"], grad_stride=strides["grad"])
    return RowsProblem(input.device, rows, aligned, "weight" in tensors, "bias" in tensors), copies


def _result_of_an_empty_row(call: RowCall) -> float:
    if call.formula is Formula.CROSS_ENTROPY and call.reduction is not Reduction.MEAN:
        return 0.0
    return -math.inf if call.formula is Formula.LOGSUMEXP else math.nan


def plan_rows(call: RowCall, tensors: Mapping[str, Operand], planner: Planner) -> None:
    """Adds a call's steps to `planner`. `tensors` has its inputs and results, by their names in BUFFERS."""
    rows = _describe(call, tensors)
    if not rows.count * rows.length:
        planner.fill(tensors["out"], _result_of_an_empty_row(call))
        if rows.parameter_grads:
            planner.fill(tensors["parameter_grads"], 0.0)
        return

    problem, copies = _lay_out(rows, call.dims, tensors)
    if rows.inner > 1 and not _reads_columns(planner.selector.backend_for(problem), rows):
        problem, copies = _lay_out(rows._replace(inner=1), call.dims, tensors)

    temporaries = {
        name: planner.temporary(view.shape, dtype) if name == "out" else planner.copy_of(view, dtype)
        for name, (view, dtype) in copies.items()
    }
    planner.solve(problem, **{name: temporaries.get(name, tensors.get(name)) for name in BUFFERS})
    if "out" in copies:
        out, _ = copies["out"]
        planner.copy(out, temporaries["out"])
