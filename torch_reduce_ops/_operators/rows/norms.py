"""The rules of `rms_norm`, `layer_norm` and the group norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS, HALVES, check_dtype, converted, roundable, widened, widens
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._core.torch_private.eager import autocasts_on_cuda
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call

from .derivatives import Saved, along_rows, gradient, normalized, weighted
from .plan import RowCall
from .problem import Formula
from .rules import RowOperator, element_dtype


class Norm(RowOperator):
    saved_inputs = ("input", "weight")

    def __init__(self, formula: Formula) -> None:
        super().__init__(formula)
        rest = "float? eps=None" if formula is Formula.RMS_NORM else "Tensor? bias=None, float eps=1e-05"
        self.parameters = f"Tensor self, SymInt[] normalized_shape, Tensor? weight=None, {rest}"
        # torch's own rms_norm has autocast only in later versions.
        self.autocast_devices = (
            ("cuda",) if formula is Formula.LAYER_NORM or autocasts_on_cuda("aten::rms_norm") else ()
        )

    def row_call(self, call: Call) -> RowCall:
        rank, element = len(call.input.shape), element_dtype(self.name, call.input.dtype, None)
        eps = torch.finfo(widened(element)).eps if call.eps is None else call.eps
        return RowCall(self.formula, tuple(range(rank - len(call.normalized_shape), rank)), element, eps)

    def results(self, call: Call) -> Sequence[Operand]:
        op, input, wanted = f"redux::{self.name}", call.input, list(call.normalized_shape)
        if not wanted:
            raise RuntimeError(f"{op}: Expected normalized_shape to be at least 1-dimensional, but got []")
        if not same_shape(input.shape[-len(wanted) :], wanted):
            too_few = self.formula is Formula.RMS_NORM and len(input.shape) < len(wanted)
            raise (ValueError if too_few else RuntimeError)(
                f"{op}: Given normalized_shape={wanted}, expected input with shape [*, {str(wanted)[1:]}, "
                f"but got input of size {list(input.shape)}"
            )
        return self._results_if_parameters_fit(call, wanted)

    def _results_if_parameters_fit(self, call: Call, wanted: Sequence[int]) -> Sequence[Operand]:
        op, input, element = f"redux::{self.name}", call.input, self.row_call(call).element
        for name in ("weight", "bias"):
            if parameter := getattr(call, name, None):
                if not same_shape(parameter.shape, wanted):
                    raise RuntimeError(
                        f"{op}: Expected {name} to be of same shape as normalized_shape, but got "
                        f"shape {list(parameter.shape)} and normalized_shape = {wanted}"
                    )
                # torch's own `rms_norm` takes a weight that is wider than its arithmetic.
                taken = [
                    each
                    for each in FLOATS
                    if self.formula is Formula.RMS_NORM or widens(each, widened(element))
                ]
                check_dtype(self.name, parameter.dtype, tuple(taken), name)
        check_same_device(self.name, *self.inputs(call))
        return [Operand.contiguous(input.shape, input.dtype, input.device)]

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        saved = Saved(self.row_call(call), call.input, call.weight)
        of_input, *of_parameters = gradient(saved, grads[0], call.input.dtype, any(needed[1:]))

        def own(flat: Tensor, parameter: Any) -> Tensor:
            """A copy, since the two lie in one tensor, and users change gradients in place."""
            copy = roundable(flat, parameter.dtype).to(parameter.dtype, copy=True)
            return copy if len(parameter.shape) == 1 else copy.view(parameter.shape)

        wanted = zip(self.inputs(call)[1:], needed[1:], strict=True)
        return [
            of_input,
            *(
                own(of_parameters[at], each) if is_needed else None
                for at, (each, is_needed) in enumerate(wanted)
            ),
        ]

    def jvp(self, call: Call, results: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        saved = Saved(self.row_call(call), call.input)
        of_input, of_weight, *of_bias = tangents
        parts = [weighted(saved, torch.ones_like(call.input), each) for each in of_bias if each is not None]
        if of_weight is not None:
            parts.append(weighted(saved, normalized(saved)[0], of_weight))
        if of_input is not None:
            parts.append(weighted(saved, along_rows(saved, of_input, transposed=False), call.weight))
        return [converted(sum(parts[1:], parts[0]), call.input.dtype)]

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        fits = not any(batched[1:]) and call.input.dim() > len(self.row_call(call).dims)
        return self(call) if fits else super().vmap(call, batched, size)

    def autocast(self, call: Call) -> Call:
        return self.map_inputs(call, lambda each: each.float() if each.dtype in HALVES else each)


class GroupNorm(Norm):
    """The input is (..., groups, channels of a group, positions), and a row is its last two dims.

    The weight and the bias are flat, with one number for each channel.
    """

    def __init__(self) -> None:
        self.formula, self.name = Formula.GROUP_NORM, "_group_norm"
        self.parameters = "Tensor self, Tensor? weight, Tensor? bias, float eps"

    def row_call(self, call: Call) -> RowCall:
        rank, element = len(call.input.shape), element_dtype(self.name, call.input.dtype, None)
        return RowCall(self.formula, (rank - 2, rank - 1), element, call.eps)

    def results(self, call: Call) -> Sequence[Operand]:
        if len(call.input.shape) < 3:
            raise RuntimeError(f"redux::{self.name}: the input needs dims of groups, channels and positions")
        groups, channels = call.input.shape[-3:-1]
        return self._results_if_parameters_fit(call, [groups * channels])


register(Norm(Formula.RMS_NORM))
register(Norm(Formula.LAYER_NORM))
register(GroupNorm())
