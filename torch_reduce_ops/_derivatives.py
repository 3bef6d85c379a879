"""Each reduction's derivative, with torch's values. Every sum in here is in the fixed order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._dtypes import converted
from ._torch_private import function_may_return_a_view, known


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
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.grown_shape = tuple(inputs[0].shape), inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else sum_to_shape(grad, ctx.shape), None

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
        if not (self.in_backward and tensor.requires_grad and torch.is_grad_enabled()):
            return tensor.expand(self.shape)
        spread: Tensor
        if function_may_return_a_view(tensor):
            spread = _Broadcast.apply(tensor, list(self.shape))
        else:  # Adding -0.0 changes no bit, and its backward sums in the fixed order too.
            spread = torch.ops.redux.add.default(tensor, tensor.new_full((), -0.0).expand(self.shape))
        return spread


class Slope(NamedTuple):
    """The derivative by each element is `factor / divisor`. The divisor is one number to a row."""

    factor: Tensor | None = None
    divisor: Tensor | int | None = None


def _mean(call: Reduced) -> Slope:
    return Slope(divisor=math.prod([call.shape[dim] for dim in call.dims]))


def _extreme(call: Reduced) -> Slope:
    ties = call.input == call.kept(call.result)
    return Slope(ties, _sum(ties, call.dims))


def _over_others(call: Reduced, values: Tensor) -> Tensor:
    return call.spread(_sum(values, call.dims)) - values


def _product_of_other_zeros(call: Reduced, zeros: Tensor, count: Tensor) -> Tensor:
    """1 or 0, written as a polynomial in the zeros, so that it has their first two derivatives."""
    total = _over_others(call, zeros)
    of_two = (total * total - _over_others(call, zeros * zeros)) / 2
    return torch.where(count == 0, 1, torch.where(count == 1, total, torch.where(count == 2, of_two, 0)))


def _scaled_product(call: Reduced, nonzeros: Tensor) -> tuple[Tensor, Tensor | int]:
    """Each row's product as two factors, since it may be out of range where its quotients are not."""

    def product(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        result: Tensor = torch.ops.redux.prod.default(values, list(call.dims), True, dtype=dtype)
        return result

    if nonzeros.dtype == torch.float64:
        return product(nonzeros), 1
    limits, size = torch.finfo(nonzeros.dtype), product(nonzeros).abs()
    # A denormal will do while it has half of its digits.
    in_range = (size >= limits.tiny * math.sqrt(limits.eps)) & (size <= limits.max)
    # Each row counts in one of the two products, and is 1 in the other.
    narrow = product(torch.where(in_range, nonzeros, 1))
    wide = product(torch.where(in_range, 1, nonzeros), torch.float64)
    size = wide.detach().abs()
    scale = (size / size.clamp(2 * limits.tiny, limits.max / 2)).clamp(limits.tiny * limits.eps, limits.max)
    scale = converted(scale, narrow.dtype)
    return narrow * converted(wide / scale, narrow.dtype), scale


def _product(call: Reduced) -> Slope:
    input = converted(call.input, call.result.dtype)
    is_zero = input == 0
    nonzeros = torch.where(is_zero, 1, input)
    product, scale = _scaled_product(call, nonzeros)
    others, other_zeros = call.spread(product) / nonzeros, _over_others(call, is_zero.long())
    # Beside a zero, a product of finite numbers is zero even if it overflowed.
    vanishes = (other_zeros > 0) & (_over_others(call, (~input.isfinite()).long()) == 0)
    others = torch.where(vanishes & ~others.isfinite(), 0, others)
    return Slope(others * _product_of_other_zeros(call, torch.where(is_zero, input, 0), other_zeros) * scale)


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


def _divided(total: Tensor, count: Tensor, unrounded: Callable[[], Tensor]) -> Tensor:
    """As torch divides, except where float16 cannot hold the total or the count."""
    if total.dtype != torch.float16:
        return total / count
    overflows = total.isinf() | count.half().isinf()
    return torch.where(overflows, (unrounded() / count).half(), total / count)


def gradient(name: str, call: Reduced, grad: Tensor) -> Tensor:
    factor, divisor = DERIVATIVES[name].slope(call)
    grad = call.kept(grad)
    if factor is None:
        # As in torch, a sum's gradient is a broadcast view, and a mean's can be written to.
        return call.spread(grad) if divisor is None else call.spread(grad / divisor).contiguous()
    if isinstance(divisor, Tensor):
        return call.spread(_divided(grad, divisor, lambda: grad.float())) * factor
    return call.spread(grad) * factor


def tangent_of_result(name: str, call: Reduced, tangent: Tensor, dtype: torch.dtype) -> Tensor:
    factor, divisor = DERIVATIVES[name].slope(call)
    if factor is not None:
        tangent = torch.where(factor, tangent, 0) if factor.dtype == torch.bool else tangent * factor
    # A mean divides before it rounds, so that a 16-bit total cannot overflow.
    reduce = (torch.ops.redux.mean if name == "mean" else torch.ops.redux.sum).default
    total: Tensor = reduce(tangent, list(call.dims), True, dtype=dtype)
    if isinstance(divisor, Tensor):
        total = _divided(total, divisor, lambda: reduce(tangent, list(call.dims), True, dtype=torch.float32))
    return total if call.keepdim else total.squeeze(call.dims)
