"""Each reduction's derivative, with torch's values. Every sum in here is in the fixed order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._torch_private import known


def _sum(tensor: Tensor, dims: Sequence[int], keepdim: bool = True) -> Tensor:
    total: Tensor = torch.ops.redux.sum.default(tensor, list(dims), keepdim)
    return total


def sum_to_shape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes a broadcast."""
    extra = tensor.dim() - len(shape)
    grown = [
        dim
        for dim, size in enumerate(tensor.shape)
        if dim < extra or (known(shape[dim - extra] == 1) and not known(size == 1))
    ]
    return _sum(tensor, grown).view(shape) if grown else tensor


class _Broadcast(torch.autograd.Function):
    """`expand`, whose own backward would use torch's sum."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, shape: list[int]) -> Tensor:
        return tensor.expand(shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, list[int]], output: Tensor) -> None:
        ctx.shape, ctx.grown_shape = inputs[0].shape, inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_to_shape(grad, ctx.shape), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.expand(ctx.grown_shape)


class Reduced(NamedTuple):
    """One call of a reduction. `input` and `result` are None unless its derivative uses them."""

    shape: Sequence[int]
    dims: tuple[int, ...]
    keepdim: bool
    ord: float
    input: Tensor
    result: Tensor
    in_backward: bool

    def kept(self, tensor: Tensor) -> Tensor:
        """A tensor shaped like the result, with the reduced dims back as size 1."""
        for dim in () if self.keepdim else self.dims:
            tensor = tensor.unsqueeze(dim)
        return tensor

    def spread(self, tensor: Tensor) -> Tensor:
        if self.in_backward and tensor.requires_grad and torch.is_grad_enabled():
            spread: Tensor = _Broadcast.apply(tensor, list(self.shape))
            return spread
        return tensor.expand(self.shape)


class Slope(NamedTuple):
    """The derivative by each element is `factor / divisor`. The divisor is one number to a row."""

    factor: Tensor | None = None
    divisor: Tensor | int | None = None


def _mean(call: Reduced) -> Slope:
    return Slope(divisor=math.prod(call.shape[dim] for dim in call.dims))


def _extreme(call: Reduced) -> Slope:
    ties = call.input == call.kept(call.result)
    return Slope(ties, _sum(ties, call.dims))


def _product_of_other_zeros(call: Reduced, input: Tensor, is_zero: Tensor) -> Tensor:
    """1 or 0, written as a polynomial in the zeros, so that it has their first two derivatives."""

    def over_others(values: Tensor) -> Tensor:
        return call.spread(_sum(values, call.dims)) - values

    zeros = torch.where(is_zero, input, 0)
    count, total = over_others(is_zero.long()), over_others(zeros)
    of_two = (total * total - over_others(zeros * zeros)) / 2
    return torch.where(count == 0, 1, torch.where(count == 1, total, torch.where(count == 2, of_two, 0)))


def _product(call: Reduced) -> Slope:
    input = call.input.to(call.result.dtype)
    is_zero = input == 0
    nonzeros = torch.where(is_zero, 1, input)
    product = torch.ops.redux.prod.default(nonzeros, list(call.dims), True)
    return Slope(call.spread(product) / nonzeros * _product_of_other_zeros(call, input, is_zero))


def _norm(call: Reduced) -> Slope:
    input, norm = call.input.to(call.result.dtype), call.kept(call.result)
    if call.ord == 1:
        return Slope(input.sgn())
    if call.ord == 2:
        return Slope((input / call.spread(norm.masked_fill(norm == 0, 1))).masked_fill(norm == 0, 0))
    ties = (input.abs() == norm) | input.isnan()
    return Slope(input.sgn() * ties, _sum(ties, call.dims))


class Derivative(NamedTuple):
    slope: Callable[[Reduced], Slope]
    uses_input: bool = False
    uses_result: bool = False


DERIVATIVES = {
    "sum": Derivative(lambda call: Slope()),
    "mean": Derivative(_mean),
    "nansum": Derivative(lambda call: Slope(~call.input.isnan()), uses_input=True),
    "amax": Derivative(_extreme, uses_input=True, uses_result=True),
    "amin": Derivative(_extreme, uses_input=True, uses_result=True),
    "prod": Derivative(_product, uses_input=True, uses_result=True),
    "vector_norm": Derivative(_norm, uses_input=True, uses_result=True),
}


def gradient(name: str, call: Reduced, grad: Tensor) -> Tensor:
    factor, divisor = DERIVATIVES[name].slope(call)
    grad = call.kept(grad)
    spread = call.spread(grad if divisor is None else grad / divisor)
    return spread if factor is None else spread * factor


def tangent_of_result(name: str, call: Reduced, tangent: Tensor, dtype: torch.dtype) -> Tensor:
    factor, divisor = DERIVATIVES[name].slope(call)
    if factor is not None:
        tangent = torch.where(factor, tangent, 0) if factor.dtype == torch.bool else tangent * factor
    # A mean divides before it rounds, so that a 16-bit total cannot overflow.
    reduce = torch.ops.redux.mean if name == "mean" else torch.ops.redux.sum
    total: Tensor = reduce.default(tangent, list(call.dims), True, dtype=dtype)
    if isinstance(divisor, Tensor):
        total = total / divisor
    return total if call.keepdim else total.squeeze(call.dims)
