"""The rules of `logsumexp`, `var` and `std`, which give one number for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_reduce_ops._core.dims import kept_shape, wrap_dims
from torch_reduce_ops._core.dtypes import HALVES, converted
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call

from .derivatives import Saved, gradient, row_slope
from .plan import RowCall
from .problem import VARIANCES, Formula
from .rules import RowOperator, element_dtype, shifted_dims


class Statistic(RowOperator):
    takes_out = True

    def __init__(self, formula: Formula) -> None:
        super().__init__(formula)
        if formula is Formula.LOGSUMEXP:
            self.parameters, self.autocast_devices = "Tensor self, int[1] dim, bool keepdim=False", ("cuda",)
        else:
            self.parameters = "Tensor self, int[1]? dim=None, *, float correction=1, bool keepdim=False"

    def row_call(self, call: Call) -> RowCall:
        rank, element = len(call.input.shape), element_dtype(self.name, call.input.dtype, None)
        dims = wrap_dims(self.name, rank, call.dim or range(rank))
        return RowCall(self.formula, dims, element, getattr(call, "correction", 0.0))

    def results(self, call: Call) -> Sequence[Operand]:
        shape = kept_shape(call.input.shape, self.row_call(call).dims, call.keepdim)
        return [Operand.contiguous(shape, call.input.dtype, call.input.device)]

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor]:
        return gradient(Saved(self.row_call(call), call.input), grads[0], call.input.dtype)

    def jvp(self, call: Call, results: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        saved = Saved(self.row_call(call), call.input)
        return [converted(saved.sum(row_slope(saved) * tangents[0]), call.input.dtype).view(results[0].shape)]

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        sample = call.input.shape[1:]
        dims = wrap_dims(self.name, len(sample), call.dim or range(len(sample)))
        batch, shifted = shifted_dims(self.name, call.input, dims)
        return self(call._replace(input=batch, dim=shifted)).view(
            size, *kept_shape(sample, dims, call.keepdim)
        )

    def autocast(self, call: Call) -> Call:
        return call._replace(input=call.input.float()) if call.input.dtype in HALVES else call


for _formula in (Formula.LOGSUMEXP, *VARIANCES):
    register(Statistic(_formula))
