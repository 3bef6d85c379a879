"""Each reduction's derivative, with torch's values. Every sum in here is in the fixed order."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._runtime.autograd import may_be_differentiated


class Reduced(Protocol):
    """One call of a reduction, over rows or groups. A "total" has one number for each, with its dims kept.

    `input` and `result` are only described, unless the derivative uses them.
    """

    ord: float
    input: Tensor
    result: Tensor

    def reduce(self, name: str, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """From values like the input to a total."""

    def spread(self, total: Tensor) -> Tensor:
        """To the input's shape. Its own backward sums in the fixed order."""

    def beside(self, total: Tensor) -> Tensor:
        """To something that broadcasts against the input, where no gradient passes."""

    def by_length(self, total: Tensor) -> Tensor:
        """Divided by the number of elements."""


class Slope(NamedTuple):
    """The derivative by each element is `factor / divisor`. The divisor is a total."""

    factor: Tensor | None = None
    divisor: Tensor | None = None


def quotient(dividend: Tensor, divisor: Tensor) -> Tensor:
    """`dividend / divisor`. On a GPU, Inductor rounds only a float64 division correctly."""
    plain = dividend / divisor
    dtype = plain.dtype  # Dynamo cannot trace `torch.result_type`.
    traced = torch.compiler.is_compiling() or type(dividend) is not Tensor
    if not traced or not dividend.is_cuda or dtype == torch.float64:
        return plain
    return (dividend.to(dtype).double() / divisor.to(dtype).double()).float().to(dtype)


def divided_by_count(total: Tensor, count: int) -> Tensor:
    """`total / count` with the CPU's bits. Given a number, a GPU would multiply by its reciprocal."""
    if not total.is_cuda:
        return total / count
    wide = total.to(widened(total.dtype))
    return quotient(wide, torch.full_like(wide, count)).to(total.dtype)


def _extreme(call: Reduced) -> Slope:
    ties = call.input == call.beside(call.result)
    return Slope(ties, call.reduce("sum", ties))


def _over_others(call: Reduced, values: Tensor) -> Tensor:
    return call.spread(call.reduce("sum", values)) - values


def _product_of_other_zeros(call: Reduced, zeros: Tensor, count: Tensor) -> Tensor:
    """1 or 0, written as a polynomial in the zeros, so that it has their first two derivatives."""
    total = _over_others(call, zeros)
    of_two = (total * total - _over_others(call, zeros * zeros)) / 2
    return torch.where(count == 0, 1, torch.where(count == 1, total, torch.where(count == 2, of_two, 0)))


def _scaled_product(call: Reduced, nonzeros: Tensor) -> tuple[Tensor, Tensor | int]:
    """Each row's product as two factors, since it may be out of range where its quotients are not."""
    product = partial(call.reduce, "prod")
    if nonzeros.dtype == torch.float64:
        return product(nonzeros), 1
    limits, size = torch.finfo(nonzeros.dtype), product(nonzeros).abs()
    # A denormal will do while it has half of its digits.
    in_range = call.beside((size >= limits.tiny * math.sqrt(limits.eps)) & (size <= limits.max))
    # Each row counts in one of the two products, and is 1 in the other.
    narrow = product(torch.where(in_range, nonzeros, 1))
    wide = product(torch.where(in_range, 1, nonzeros), torch.float64)
    size = wide.detach().abs()
    scale = (size / size.clamp(2 * limits.tiny, limits.max / 2)).clamp(limits.tiny * limits.eps, limits.max)
    scale = converted(scale, narrow.dtype)
    return narrow * converted(wide / scale, narrow.dtype), call.beside(scale)


def _count_others(call: Reduced, marked: Tensor) -> Tensor:
    """Exact up to 2. In bytes, since there is one for each element."""
    return call.beside(call.reduce("sum", marked).clamp(max=4).byte()) - marked.byte()


def _not_finite(values: Tensor) -> Tensor:
    """Without the copy of the values that `isfinite` makes."""
    return ~((values > -math.inf) & (values < math.inf))


def _product(call: Reduced) -> Slope:
    input = converted(call.input, call.result.dtype)
    other_zeros = _count_others(call, input == 0)
    others = torch.where(input == 0, 1, input)  # One name, so that each step frees the last.
    product, scale = _scaled_product(call, others)
    others = quotient(call.spread(product), others)
    # Beside a zero, a product of finite numbers is zero even if it overflowed.
    others.masked_fill_(
        _not_finite(others) & (other_zeros > 0) & (_count_others(call, _not_finite(input)) == 0), 0
    )
    if may_be_differentiated([input]):
        others = others * _product_of_other_zeros(call, torch.where(input == 0, input, 0), other_zeros)
    else:
        others.mul_(other_zeros.logical_not_())
    return Slope(others * scale)


def _norm(call: Reduced) -> Slope:
    input, norm = call.input.to(call.result.dtype), call.result
    if call.ord == 1:
        return Slope(input.sgn())
    if call.ord == 2:
        divisor = call.spread(norm.masked_fill(norm == 0, 1))
        return Slope(quotient(input, divisor).masked_fill(call.beside(norm == 0), 0))
    ties = (input.abs() == call.beside(norm)) | input.isnan()
    return Slope(input.sgn() * ties, call.reduce("sum", ties))


SLOPES: dict[str, Callable[[Reduced], Slope]] = {
    "sum": lambda call: Slope(),
    "mean": lambda call: Slope(),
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
        return quotient(total, count)
    overflows = total.isinf() | count.half().isinf()
    return torch.where(overflows, quotient(unrounded(), count).half(), quotient(total, count))


def gradient(name: str, call: Reduced, grad: Tensor) -> Tensor:
    factor, divisor = SLOPES[name](call)
    if factor is None:
        # As in torch 2.11, a sum's gradient is a broadcast view, and a mean's can be written to.
        return call.spread(call.by_length(grad)).contiguous() if name == "mean" else call.spread(grad)
    if divisor is not None:
        return call.spread(_divided(grad, divisor, lambda: grad.float())) * factor
    return call.spread(grad) * factor


def tangent_of_result(name: str, call: Reduced, tangent: Tensor) -> Tensor:
    factor, divisor = SLOPES[name](call)
    if factor is not None:
        tangent = torch.where(factor, tangent, 0) if factor.dtype == torch.bool else tangent * factor
    # A mean divides before it rounds, so that a 16-bit total cannot overflow.
    reduce = partial(call.reduce, "mean" if name == "mean" else "sum", tangent)
    total = reduce(call.result.dtype)
    return total if divisor is None else _divided(total, divisor, lambda: reduce(torch.float32))
