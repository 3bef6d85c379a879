"""A reduction over groups, as its derivatives see it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._core.torch_private.dtensor import on_the_whole
from torch_reduce_ops._runtime.rules import Call, Operator

from ..reductions import Options
from ..slopes import USE_THE_RESULT, quotient


class _Gather(torch.autograd.Function):
    """`index_select`, whose own backward would use atomics."""

    generate_vmap_rule = True

    @staticmethod
    def forward(total: Tensor, dim: int, index: Tensor) -> Tensor:
        return total.index_select(dim, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, Tensor], output: Tensor) -> None:
        ctx.dim, ctx.size = inputs[1], inputs[0].shape[inputs[1]]
        ctx.save_for_backward(inputs[2])
        ctx.save_for_forward(inputs[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.redux.group_reduce("sum", grad, *ctx.saved_tensors, ctx.size, ctx.dim), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return tangent.index_select(ctx.dim, *ctx.saved_tensors)


class OverGroups:
    """A `slopes.Reduced`."""

    def __init__(self, op: Operator, call: Call, options: Options, result: Any) -> None:
        self._op, self._call, self._dim = op, call, options.dim
        self.ord, self.input, self._by_index = options.ord, call.input, "size" in call._fields
        # Found again, so that a sum's result is not kept alive, nor barred from being changed in place.
        self.result = op(call) if call.op in USE_THE_RESULT else result
        self._groups = result.shape[self._dim]
        self._index = call.index if self._by_index else on_the_whole(self._index_of_rows, call.offsets)

    def _index_of_rows(self, offsets: Tensor) -> Tensor:
        """Rows outside all groups count in one more, at either end."""
        places = torch.arange(self.input.shape[self._dim], device=offsets.device)
        return torch.searchsorted(offsets.contiguous(), places, right=True)

    def _along_dim(self, vector: Tensor) -> Tensor:
        return vector.view(-1, *[1] * (len(self.input.shape) - 1 - self._dim))

    def _lengths(self) -> Tensor:
        def counts(index: Tensor) -> Tensor:
            return index.new_zeros(self._groups).index_add(0, index, torch.ones_like(index))

        return self._along_dim(
            on_the_whole(counts, self._index)
            if self._by_index
            else on_the_whole(torch.diff, self._call.offsets)
        )

    def reduce(self, name: str, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        total: Tensor = self._op(self._call._replace(op=name, input=values, dtype=dtype, ord=None))
        return total

    def spread(self, total: Tensor) -> Tensor:
        if not self._by_index:
            ends = total.new_ones([1 if dim == self._dim else size for dim, size in enumerate(total.shape)])
            total = torch.cat([ends, total, ends], self._dim)
        again = total.requires_grad and torch.is_grad_enabled()
        return (_Gather.apply if again else Tensor.index_select)(total, self._dim, self._index)  # type: ignore[no-any-return, operator]

    beside = spread

    def by_length(self, total: Tensor) -> Tensor:
        return converted(quotient(total.to(widened(total.dtype)), self._lengths().clamp(min=1)), total.dtype)

    def inside(self, grad: Tensor) -> Tensor:
        """Zeros for the rows outside all groups."""
        if self._by_index:
            return grad
        return grad.masked_fill(self._along_dim((self._index == 0) | (self._index > self._groups)), 0)

    def unless_empty(self, tangent: Tensor) -> Tensor:
        return tangent.masked_fill(self._lengths() == 0, 0)
