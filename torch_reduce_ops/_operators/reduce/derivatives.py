"""Each reduction's derivative, with torch's values. Every sum in here is in the fixed order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import converted

from ..broadcasting import broadcast, sum_over


class Reduced(NamedTuple):
    """One call of a reduction. `input` and `result` are only described, unless its derivative uses them."""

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
        return broadcast(tensor, self.shape) if self.in_backward else tensor.expand(self.shape)


class Slope(NamedTuple):
    """The derivative by each element is `factor / divisor`. The divisor is one number to a row."""

    factor: Tensor | None = None
    divisor: Tensor | int | None = None


def _mean(call: Reduced) -> Slope:
    return Slope(divisor=math.prod([call.shape[dim] for dim in call.dims]))


def _extreme(call: Reduced) -> Slope:
    ties = call.input == call.kept(call.result)
    return Slope(ties, sum_over(ties, call.dims))


def _over_others(call: Reduced, values: Tensor) -> Tensor:
    return call.spread(sum_over(values, call.dims)) - values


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
    return Slope(input.sgn() * ties, sum_over(ties, call.dims))


SLOPES: dict[str, Callable[[Reduced], Slope]] = {
    "sum": lambda call: Slope(),
    "mean": _mean,
    "nansum": lambda call: Slope(~call.input.isnan()),
    "amax": _extreme,
    "amin": _extreme,
    "prod": _product,
    "vector_norm": _norm,
}
USE_THE_RESULT = ("amax", "amin", "vector_norm")
USE_THE_INPUT = (*USE_THE_RESULT, "nansum", "prod")


def _divided(total: Tensor, count: Tensor, unrounded: Callable[[], Tensor]) -> Tensor:
    """As torch divides, except where float16 cannot hold the total or the count."""
    if total.dtype != torch.float16:
        return total / count
    overflows = total.isinf() | count.half().isinf()
    return torch.where(overflows, (unrounded() / count).half(), total / count)


def gradient(name: str, call: Reduced, grad: Tensor) -> Tensor:
    factor, divisor = SLOPES[name](call)
    grad = call.kept(grad)
    if factor is None:
        # As in torch 2.11, a sum's gradient is a broadcast view, and a mean's can be written to.
        return call.spread(grad) if divisor is None else call.spread(grad / divisor).contiguous()
    if isinstance(divisor, Tensor):
        return call.spread(_divided(grad, divisor, lambda: grad.float())) * factor
    return call.spread(grad) * factor


def tangent_of_result(name: str, call: Reduced, tangent: Tensor) -> Tensor:
    factor, divisor = SLOPES[name](call)
    if factor is not None:
        tangent = torch.where(factor, tangent, 0) if factor.dtype == torch.bool else tangent * factor
    # A mean divides before it rounds, so that a 16-bit total cannot overflow.
    reduce = (torch.ops.redux.mean if name == "mean" else torch.ops.redux.sum).default
    total: Tensor = reduce(tangent, list(call.dims), True, dtype=call.result.dtype)
    if isinstance(divisor, Tensor):
        total = _divided(total, divisor, lambda: reduce(tangent, list(call.dims), True, dtype=torch.float32))
    return total if call.keepdim else total.squeeze(call.dims)
