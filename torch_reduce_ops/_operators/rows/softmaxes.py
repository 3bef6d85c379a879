"""The rules of `softmax` and `log_softmax`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.dtypes import converted
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call

from .derivatives import Saved, along_rows, gradient
from .plan import RowCall
from .problem import Formula
from .rules import RowOperator, element_dtype, shifted_dims


class Softmax(RowOperator):
    parameters = "Tensor self, int dim, ScalarType? dtype=None"
    takes_out = saves_results = True
    saved_inputs = ()
    autocast_devices = ("cuda",)

    def row_call(self, call: Call) -> RowCall:
        element = element_dtype(self.name, call.input.dtype, call.dtype)
        return RowCall(self.formula, wrap_dims(self.name, len(call.input.shape), [call.dim]), element)

    def results(self, call: Call) -> Sequence[Operand]:
        element = self.row_call(call).element
        return [Operand.contiguous(call.input.shape, call.dtype or element, call.input.device)]

    def _saved(self, call: Call, result: Tensor) -> Saved:
        return Saved(self.row_call(call)._replace(element=result.dtype), result)

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor]:
        return gradient(self._saved(call, results[0]), grads[0], self.row_call(call).element)

    def jvp(self, call: Call, results: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        return [
            converted(
                along_rows(self._saved(call, results[0]), tangents[0], transposed=False), results[0].dtype
            )
        ]

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        batch, (dim,) = shifted_dims(self.name, call.input, [call.dim])
        return self(call._replace(input=batch, dim=dim)).view(call.input.shape)


register(Softmax(Formula.SOFTMAX))
register(Softmax(Formula.LOG_SOFTMAX))
