"""The derivatives of reductions over groups.

`_operators/slopes.py` has each reduction's formula, written in terms of a few operations, such as giving
every element its group's total. `OverGroups` provides those operations for groups.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._core.torch_private.dtensor import on_full_tensor
from torch_reduce_ops._runtime.rules import Operator

from ..reductions import Options
from ..slopes import USE_THE_RESULT, quotient
from .call import GroupCall


class _Gather(torch.autograd.Function):
    """`index_select`, with a reproducible backward pass. torch's own would add with atomics, in any order."""

    generate_vmap_rule = True

    @staticmethod
    def forward(total: Tensor, dim: int, index: Tensor) -> Tensor:
        return total.index_select(dim, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, Tensor], output: Tensor) -> None:
        total, dim, index = inputs
        ctx.dim, ctx.size = dim, total.shape[dim]
        ctx.save_for_backward(index)
        ctx.save_for_forward(index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.redux.group_reduce("sum", grad, *ctx.saved_tensors, ctx.size, ctx.dim), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return tangent.index_select(ctx.dim, *ctx.saved_tensors)


class OverGroups:
    """One call of a reduction over groups, with the methods of `slopes.Reduced`.

    A *total* is a tensor of the result's shape, with one value per group.

    Offsets are first turned into an index, whose groups are numbered from 1. The positions before the first
    offset get 0, and those from the last offset on get `groups + 1`. So for a length of 5, the offsets
    [1, 3, 4] become the index [0, 1, 1, 2, 3].
    """

    def __init__(self, op: Operator[Any], call: GroupCall[Any], options: Options, result: Any) -> None:
        self._op, self._call, self._dim = op, call, options.dim
        self.ord, self.input = options.ord, call.input
        # The result is computed again where it is needed. An operator saves its result for all reductions
        # or for none. Saving it would keep even a sum's result alive, and forbid changing it in place.
        self.result = op(call) if call.op in USE_THE_RESULT else result
        self._groups, self._has_offsets = result.shape[self._dim], call.offsets is not None
        grouping: Any = call.offsets if self._has_offsets else call.index
        self._index = on_full_tensor(self._index_from_offsets, grouping) if self._has_offsets else grouping
        self._grouping = grouping

    def _index_from_offsets(self, offsets: Tensor) -> Tensor:
        positions = torch.arange(self.input.shape[self._dim], device=offsets.device)
        return torch.searchsorted(offsets.contiguous(), positions, right=True)

    def _along_dim(self, vector: Tensor) -> Tensor:
        """Returns a view of a 1-d tensor that broadcasts along the groups' dim."""
        return vector.view(-1, *[1] * (len(self.input.shape) - 1 - self._dim))

    def _group_lengths(self) -> Tensor:
        def counts(index: Tensor) -> Tensor:
            return index.new_zeros(self._groups).index_add(0, index, torch.ones_like(index))

        return self._along_dim(on_full_tensor(torch.diff if self._has_offsets else counts, self._grouping))

    def reduce(self, name: str, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Reduces `values`, which have the input's shape, over the same groups by the reduction `name`."""
        total: Tensor = self._op(self._call._replace(op=name, input=values, dtype=dtype, ord=None))
        return total

    def expand(self, total: Tensor) -> Tensor:
        """Returns a tensor of the input's shape, with each group's total at each of its positions."""
        if self._has_offsets:  # Add placeholders for the positions before and after all groups.
            ends = total.new_ones([1 if dim == self._dim else size for dim, size in enumerate(total.shape)])
            total = torch.cat([ends, total, ends], self._dim)
        if total.requires_grad and torch.is_grad_enabled():
            return _Gather.apply(total, self._dim, self._index)  # type: ignore[no-any-return, no-untyped-call]
        return total.index_select(self._dim, self._index)

    broadcast = expand  # A total has one value per group, so it cannot broadcast to the input unexpanded.

    def by_length(self, total: Tensor) -> Tensor:
        """Divides each group's total by its number of elements."""
        wide = total.to(widened(total.dtype))
        return converted(quotient(wide, self._group_lengths().clamp(min=1)), total.dtype)

    def zero_outside_groups(self, grad: Tensor) -> Tensor:
        """Returns the input's gradient with zeros at the positions that belong to no group."""
        if not self._has_offsets:
            return grad
        return grad.masked_fill(self._along_dim((self._index == 0) | (self._index > self._groups)), 0)

    def zero_empty_groups(self, tangent: Tensor) -> Tensor:
        """Returns the result's tangent with zeros for the empty groups, whose results are constants."""
        return tangent.masked_fill(self._group_lengths() == 0, 0)
