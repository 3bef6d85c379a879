"""Defines the operators `rms_norm`, `layer_norm` and `_group_norm`: their schemas, checks and derivatives.

`_group_norm` is private, and replaces torch's `group_norm` under `invariant`. A row is a set of elements that
are normalized together, and an Operand is a tensor's layout with no data.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dtypes import FLOATS, check_dtype, converted, roundable, widened, widens
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._core.torch_private.eager import autocasts_on_cuda
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import TensorT

from .derivatives import SavedRows, gradients, jacobian_product, normalized, weighted
from .plan import RowCall
from .problem import PARAMETERS, Formula
from .rules import RowOperator, element_dtype


class NormCall(NamedTuple, Generic[TensorT]):
    input: TensorT
    normalized_shape: Sequence[int] = ()  # `_group_norm` has none.
    weight: TensorT | None = None
    bias: TensorT | None = None  # `rms_norm` has none.
    eps: float | None = None


class Norm(RowOperator[NormCall[Any]]):
    """`rms_norm` or `layer_norm`. A row is the input's last dims, which must be `normalized_shape`."""

    call_type = NormCall
    saved_inputs = ("input", "weight")

    def __init__(self, formula: Formula) -> None:
        super().__init__(formula)
        last = "float? eps=None" if formula is Formula.RMS_NORM else "Tensor? bias=None, float eps=1e-05"
        self.parameters = f"Tensor self, SymInt[] normalized_shape, Tensor? weight=None, {last}"
        # torch's own rms_norm has autocast only in later versions.
        if formula is Formula.LAYER_NORM or autocasts_on_cuda("aten::rms_norm"):
            self.autocast_devices = ("cuda",)

    def row_call(self, call: NormCall[Any]) -> RowCall:
        rank, element = len(call.input.shape), element_dtype(self.name, call.input.dtype)
        row_rank = 2 if self.formula is Formula.GROUP_NORM else len(call.normalized_shape)
        eps = torch.finfo(widened(element)).eps if call.eps is None else call.eps
        return RowCall(self.formula, tuple(range(rank - row_rank, rank)), element, eps)

    def _parameter_shape(self, call: NormCall[Operand]) -> list[int]:
        """Checks the input's shape, and returns the one that the weight and the bias must have."""
        op, input, shape = f"redux::{self.name}", call.input, list(call.normalized_shape)
        if not shape:
            raise RuntimeError(f"{op}: Expected normalized_shape to be at least 1-dimensional, but got []")
        if not same_shape(input.shape[-len(shape) :], shape):
            too_few_dims = self.formula is Formula.RMS_NORM and len(input.shape) < len(shape)
            raise (ValueError if too_few_dims else RuntimeError)(  # As torch does.
                f"{op}: Given normalized_shape={shape}, expected input with shape [*, {str(shape)[1:]}, "
                f"but got input of size {list(input.shape)}"
            )
        return shape

    def results(self, call: NormCall[Operand]) -> Sequence[Operand]:
        shape, arithmetic = self._parameter_shape(call), widened(self.row_call(call).element)
        # torch's own `rms_norm` takes a weight that is wider than its arithmetic.
        dtypes = [dtype for dtype in FLOATS if self.formula is Formula.RMS_NORM or widens(dtype, arithmetic)]
        for name, parameter in ("weight", call.weight), ("bias", call.bias):
            if parameter is None:
                continue
            if not same_shape(parameter.shape, shape):
                raise RuntimeError(
                    f"redux::{self.name}: Expected {name} to be of same shape as normalized_shape, but got "
                    f"shape {list(parameter.shape)} and normalized_shape = {shape}"
                )
            check_dtype(self.name, parameter.dtype, tuple(dtypes), name)
        check_same_device(self.name, call.input, call.weight, call.bias)
        return [Operand.contiguous(call.input.shape, call.input.dtype, call.input.device)]

    def backward(
        self, call: NormCall[Tensor], results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor]:
        needed_parameters = [name for name in PARAMETERS[self.formula] if name in needed]
        saved = SavedRows(self.row_call(call), call.input, call.weight)
        by_name = gradients(saved, grads[0], call.input.dtype, for_parameters=bool(needed_parameters))
        for name in needed_parameters:
            parameter = getattr(call, name)
            # A copy, since both gradients lie in one tensor, and users change gradients in place.
            copy = roundable(by_name[name], parameter.dtype).to(parameter.dtype, copy=True)
            by_name[name] = copy if len(parameter.shape) == 1 else copy.view(parameter.shape)
        return by_name

    def jvp(
        self, call: NormCall[Tensor], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        saved, terms = self.saved_rows(call, results[0]), []
        if "bias" in tangents:
            terms.append(weighted(saved, torch.ones_like(call.input), tangents["bias"]))
        if "weight" in tangents:
            terms.append(weighted(saved, normalized(saved)[0], tangents["weight"]))
        if "input" in tangents:
            unweighted = jacobian_product(saved, tangents["input"], transposed=False)
            terms.append(weighted(saved, unweighted, call.weight))
        return [converted(sum(terms[1:], terms[0]), call.input.dtype)]

    def vmap(self, call: NormCall[Tensor], batched: Collection[str], size: int) -> Any:
        # vmap's batch dim simply adds more rows, unless a parameter is batched or a sample has too few dims.
        is_more_rows = set(batched) <= {"input"} and call.input.dim() > len(self.row_call(call).dims)
        return self(call) if is_more_rows else super().vmap(call, batched, size)


class GroupNorm(Norm):
    """The input is (..., groups, channels of a group, positions), and a row is its last two dims.

    The weight and the bias are flat, with one number for each channel of each group.
    """

    def __init__(self) -> None:
        self.formula, self.name = Formula.GROUP_NORM, "_group_norm"
        self.parameters = "Tensor self, Tensor? weight, Tensor? bias, float eps"

    def _parameter_shape(self, call: NormCall[Operand]) -> list[int]:
        if len(call.input.shape) < 3:
            raise RuntimeError(f"redux::{self.name}: the input needs dims of groups, channels and positions")
        groups, channels = call.input.shape[-3:-1]
        return [groups * channels]


register(Norm(Formula.RMS_NORM))
register(Norm(Formula.LAYER_NORM))
register(GroupNorm())
