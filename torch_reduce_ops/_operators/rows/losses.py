"""The rules of `cross_entropy`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dims import kept_shape
from torch_reduce_ops._core.dtypes import check_dtype, converted, widened
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call, Planner

from ..broadcasting import broadcast
from .derivatives import Saved, gradient, row_slope
from .plan import RowCall
from .problem import Formula, Reduction
from .rules import RowOperator, element_dtype


def _check_targets(target: Tensor, classes: int, ignore_index: int) -> None:
    """On the CPU. On a GPU the kernels assert it."""
    if not target.numel() or all(0 <= int(extreme) < classes for extreme in target.aminmax()):
        return
    wrong = (target.long() != ignore_index) & ((target < 0) | (target.long() >= classes))
    if wrong.any():
        raise IndexError(f"redux::cross_entropy: Target {int(target[wrong][0])} is out of bounds.")


def _counted(call: Call, values: Tensor) -> Tensor:
    """Divides by the rows that are not ignored, for a mean."""
    if call.reduction != "mean":
        return values
    count: Tensor = torch.ops.redux.sum.default(call.target.long() != call.ignore_index)
    return values / count


class CrossEntropy(RowOperator):
    parameters = (
        'Tensor self, Tensor target, *, int ignore_index=-100, str reduction="mean", ScalarType? dtype=None'
    )
    saved_inputs = ("input", "target")
    autocast_devices = ("cuda", "cpu")

    def row_call(self, call: Call) -> RowCall:
        element = element_dtype(self.name, call.input.dtype, call.dtype)
        dims, reduction = (min(len(call.input.shape) - 1, 1),), Reduction[call.reduction.upper()]
        return RowCall(self.formula, dims, element, 0.0, call.ignore_index, reduction=reduction)

    def _rows_shape(self, call: Call) -> tuple[int, ...]:
        return kept_shape(call.input.shape, self.row_call(call).dims, False)

    def results(self, call: Call) -> Sequence[Operand]:
        op, input, target = "redux::cross_entropy", call.input, call.target
        if call.reduction not in ("none", "sum", "mean"):
            raise ValueError(
                f"{op}: {call.reduction} is not a valid value for reduction: use none, sum or mean"
            )
        if not input.shape:
            raise IndexError(f"{op}: Dimension out of range: the input needs a dim of classes")
        check_dtype(self.name, target.dtype, (torch.int64, torch.uint8), "a target")
        check_same_device(self.name, input, target)
        rows = self._rows_shape(call)
        if not (same_shape(target.shape, rows) or (not rows and same_shape(target.shape, [1]))):
            if rows and not same_shape(target.shape[:1], rows[:1]):
                raise ValueError(
                    f"{op}: Expected input batch_size ({rows[0]}) to match target {list(target.shape)}"
                )
            raise RuntimeError(f"{op}: Expected target size {list(rows)}, got {list(target.shape)}")
        return [
            Operand.contiguous(
                rows if call.reduction == "none" else (), call.dtype or input.dtype, input.device
            )
        ]

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        kernel, classes = super().plan(call, results, choose), call.input.shape[self.row_call(call).dims[0]]
        if call.input.device.type != "cpu":
            return kernel

        # A native kernel refuses such a target too. The shortcut then leaves the call to this, for the error.
        def run(input: Tensor, target: Tensor, out: Tensor) -> None:
            _check_targets(target, classes, call.ignore_index)
            kernel.run(input, target, out)

        return kernel._replace(run=run)

    def _saved(self, call: Call) -> Saved:
        asked = self.row_call(call)
        return Saved(asked, converted(call.input, asked.element), target=call.target)

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        saved = self._saved(call)
        each_row = broadcast(_counted(call, grads[0].to(widened(saved.x.dtype))), self._rows_shape(call))
        return gradient(saved, each_row.contiguous(), saved.x.dtype)[0], None

    def jvp(self, call: Call, results: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        saved = self._saved(call)
        losses = saved.sum(row_slope(saved) * tangents[0]).view(self._rows_shape(call))
        # An ignored row's slope is 0, but its tangent may not be finite.
        losses = losses.masked_fill(call.target.reshape(losses.shape).long() == call.ignore_index, 0)
        if call.reduction != "none":
            losses = _counted(call, torch.ops.redux.sum.default(losses))
        return [converted(losses, results[0].dtype)]


register(CrossEntropy(Formula.CROSS_ENTROPY))
