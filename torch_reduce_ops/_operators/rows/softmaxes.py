"""Defines the operators `softmax` and `log_softmax`: their schemas, checks and derivatives.

The derivatives start from the saved result and not from the input, as torch's do. An Operand is a tensor's
layout with no data.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.dtypes import converted
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import TensorT

from .derivatives import SavedRows, fused_gradients, jacobian_product
from .plan import RowCall
from .problem import Formula
from .rules import RowOperator, dims_in_batch, element_dtype


def softmax_gradient(formula: Formula, grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Returns the gradient of the input of either softmax in `dtype`, from that operator's result."""
    saved = SavedRows(RowCall(formula, (dim,), result.dtype), result)
    return fused_gradients(saved, grad, dtype)["input"]


class SoftmaxCall(NamedTuple, Generic[TensorT]):
    input: TensorT
    dim: int
    dtype: torch.dtype | None


class Softmax(RowOperator[SoftmaxCall[Any]]):
    parameters = "Tensor self, int dim, ScalarType? dtype=None"
    call_type = SoftmaxCall
    takes_out = saves_results = True
    saved_inputs = ()
    autocast_devices = ("cuda",)

    def row_call(self, call: SoftmaxCall[Any]) -> RowCall:
        element = element_dtype(self.name, call.input.dtype, call.dtype)
        return RowCall(self.formula, wrap_dims(self.name, len(call.input.shape), [call.dim]), element)

    def results(self, call: SoftmaxCall[Operand]) -> Sequence[Operand]:
        element = self.row_call(call).element
        return [Operand.contiguous(call.input.shape, call.dtype or element, call.input.device)]

    def saved_rows(self, call: SoftmaxCall[Tensor], result: Tensor) -> SavedRows:
        return SavedRows(self.row_call(call)._replace(element=result.dtype), result)

    def jvp(
        self, call: SoftmaxCall[Tensor], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        tangent = jacobian_product(self.saved_rows(call, results[0]), tangents["input"], transposed=False)
        return [converted(tangent, results[0].dtype)]

    def vmap(self, call: SoftmaxCall[Tensor], batched: Collection[str], size: int) -> Any:
        batch, (dim,) = dims_in_batch(self.name, call.input, [call.dim])
        return self(call._replace(input=batch, dim=dim)).view(call.input.shape)


register(Softmax(Formula.SOFTMAX))
register(Softmax(Formula.LOG_SOFTMAX))
