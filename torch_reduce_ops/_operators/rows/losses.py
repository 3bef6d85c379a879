"""Defines the operator `cross_entropy`: its schema, checks and derivatives.

A row is the logits of one sample, or of one pixel, over all classes. An Operand is a tensor's layout with no
data.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dims import kept_shape
from torch_reduce_ops._core.dtypes import check_dtype, converted, widened
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import TensorT

from ..broadcasting import broadcast
from .derivatives import SavedRows, gradients, row_slope
from .plan import RowCall
from .problem import Formula, Reduction
from .rules import RowOperator, element_dtype


class LossCall(NamedTuple, Generic[TensorT]):
    input: TensorT
    target: TensorT
    ignore_index: int
    reduction: str
    dtype: torch.dtype | None


def check_targets(classes: int, ignore_index: int, target: Tensor) -> None:
    """Raises IndexError for a target that is neither a class nor ignored."""
    wrong = (target.long() != ignore_index) & ((target < 0) | (target.long() >= classes))
    if wrong.any():
        raise IndexError(f"redux::cross_entropy: Target {int(target[wrong][0])} is out of bounds.")


def divided_if_mean(call: LossCall[Tensor], values: Tensor) -> Tensor:
    """For the reduction "mean", divides by the number of rows that are not ignored."""
    if call.reduction != "mean":
        return values
    count: Tensor = torch.ops.redux.sum.default(call.target.long() != call.ignore_index)
    return values / count


class CrossEntropy(RowOperator[LossCall[Any]]):
    parameters = (
        'Tensor self, Tensor target, *, int ignore_index=-100, str reduction="mean", ScalarType? dtype=None'
    )
    call_type = LossCall
    saved_inputs = ("input", "target")
    autocast_devices = ("cuda", "cpu")

    def row_call(self, call: LossCall[Any]) -> RowCall:
        element = element_dtype(self.name, call.input.dtype, call.dtype)
        class_dim, reduction = min(len(call.input.shape) - 1, 1), Reduction[call.reduction.upper()]
        return RowCall(self.formula, (class_dim,), element, 0.0, call.ignore_index, reduction=reduction)

    def _losses_shape(self, call: LossCall[Any]) -> tuple[int, ...]:
        return kept_shape(call.input.shape, self.row_call(call).dims, False)

    def results(self, call: LossCall[Operand]) -> Sequence[Operand]:
        op, input, target = "redux::cross_entropy", call.input, call.target
        if call.reduction not in ("none", "sum", "mean"):
            raise ValueError(
                f"{op}: {call.reduction} is not a valid value for reduction: use none, sum or mean"
            )
        if not input.shape:
            raise IndexError(f"{op}: Dimension out of range: the input needs a dim of classes")
        check_dtype(self.name, target.dtype, (torch.int64, torch.uint8), "a target")
        check_same_device(self.name, input, target)
        shape = self._losses_shape(call)
        if not (same_shape(target.shape, shape) or (not shape and same_shape(target.shape, [1]))):
            if shape and not same_shape(target.shape[:1], shape[:1]):
                raise ValueError(
                    f"{op}: Expected input batch_size ({shape[0]}) to match target {list(target.shape)}"
                )
            raise RuntimeError(f"{op}: Expected target size {list(shape)}, got {list(target.shape)}")
        result_shape = shape if call.reduction == "none" else ()
        return [Operand.contiguous(result_shape, call.dtype or input.dtype, input.device)]

    def plan(self, call: LossCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        # On a GPU, the kernels assert that the targets are in range.
        if call.input.device.type == "cpu":
            (class_dim,) = self.row_call(call).dims
            classes = call.input.shape[class_dim]
            check = partial(check_targets, classes, call.ignore_index)
            if classes:
                planner.add_check(check, call.target)
            else:
                # A repeated call runs in C++, which skips checks and relies on the kernel to refuse a bad
                # target. With no classes no kernel runs, so this is a step, which keeps the call in Python.
                planner.add_step(check, call.target)
        super().plan(call, results, planner)

    def saved_rows(self, call: LossCall[Tensor], result: Tensor) -> SavedRows:
        row_call = self.row_call(call)
        return SavedRows(row_call, converted(call.input, row_call.element), target=call.target)

    def backward(
        self, call: LossCall[Tensor], results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor]:
        saved = self.saved_rows(call, results[0])
        grad = divided_if_mean(call, grads[0].to(widened(saved.x.dtype)))
        return gradients(saved, broadcast(grad, self._losses_shape(call)).contiguous(), saved.x.dtype)

    def jvp(
        self, call: LossCall[Tensor], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        saved = self.saved_rows(call, results[0])
        tangent = saved.sum(row_slope(saved) * tangents["input"]).view(self._losses_shape(call))
        # An ignored row's slope is 0, but its input's tangent may not be finite.
        tangent = tangent.masked_fill(call.target.reshape(tangent.shape).long() == call.ignore_index, 0)
        if call.reduction != "none":
            tangent = divided_if_mean(call, torch.ops.redux.sum.default(tangent))
        return [converted(tangent, results[0].dtype)]


register(CrossEntropy(Formula.CROSS_ENTROPY))
