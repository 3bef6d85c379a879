"""Defines the operators `logsumexp`, `var` and `std`: their schemas, checks and derivatives.

Each gives one number per row, where a row is a set of elements that are reduced together. An Operand is a
tensor's layout with no data.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic

from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dims import kept_shape, wrap_dims
from torch_reduce_ops._core.dtypes import converted
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import TensorT

from .derivatives import row_slope
from .plan import RowCall
from .problem import Formula
from .rules import RowOperator, dims_in_batch, element_dtype


class StatisticCall(NamedTuple, Generic[TensorT]):
    input: TensorT
    dim: Sequence[int] | None  # None or empty means all dims.
    keepdim: bool
    correction: float = 0.0  # `logsumexp` has none.


class Statistic(RowOperator[StatisticCall[Any]]):
    call_type = StatisticCall
    takes_out = True

    def __init__(self, formula: Formula) -> None:
        super().__init__(formula)
        if formula is Formula.LOGSUMEXP:
            self.parameters = "Tensor self, int[1] dim, bool keepdim=False"
            self.autocast_devices = ("cuda",)
        else:
            self.parameters = "Tensor self, int[1]? dim=None, *, float correction=1, bool keepdim=False"

    def row_call(self, call: StatisticCall[Any]) -> RowCall:
        rank, element = len(call.input.shape), element_dtype(self.name, call.input.dtype)
        dims = wrap_dims(self.name, rank, call.dim or range(rank))
        return RowCall(self.formula, dims, element, call.correction)

    def results(self, call: StatisticCall[Operand]) -> Sequence[Operand]:
        shape = kept_shape(call.input.shape, self.row_call(call).dims, call.keepdim)
        return [Operand.contiguous(shape, call.input.dtype, call.input.device)]

    def jvp(
        self, call: StatisticCall[Tensor], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        saved = self.saved_rows(call, results[0])
        tangent = saved.sum(row_slope(saved) * tangents["input"])
        return [converted(tangent, call.input.dtype).view(results[0].shape)]

    def vmap(self, call: StatisticCall[Tensor], batched: Collection[str], size: int) -> Any:
        sample_shape = call.input.shape[1:]
        sample_dims = wrap_dims(self.name, len(sample_shape), call.dim or range(len(sample_shape)))
        batch, dims = dims_in_batch(self.name, call.input, sample_dims)
        result = self(call._replace(input=batch, dim=dims))
        return result.view(size, *kept_shape(sample_shape, sample_dims, call.keepdim))


register(Statistic(Formula.LOGSUMEXP))
register(Statistic(Formula.VAR))
register(Statistic(Formula.STD))
