"""The derivative of each reduction, for reductions over dims and over groups alike.

A *row* is the set of elements that are reduced to one result. A *slope* is the derivative of a row's result
with respect to each of the row's elements. The backward pass multiplies the result's gradient by the slope,
and forward mode sums the input's tangent times the slope. The formulas are torch's, but every sum is made by
our own operators, whose bits do not depend on the shape (docs/order.md).
"""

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
    """One call of a reduction, as the formulas here see it.

    A *total* is a tensor with one number for each row, in which the reduced dims are kept. `result` is a
    total. `input` and `result` have only a shape and a dtype, unless USE_THE_INPUT or USE_THE_RESULT names
    the reduction.
    """

    ord: float
    input: Tensor
    result: Tensor

    def reduce(self, name: str, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Reduces a tensor of the input's shape to a total, by the reduction of this name."""

    def expand(self, total: Tensor) -> Tensor:
        """Returns a tensor of the input's shape, in which each element has its row's number.

        The backward pass of this expansion sums with our own operators.
        """

    def broadcast(self, total: Tensor) -> Tensor:
        """Like `expand`, for a total that needs no gradient. The result need only broadcast to the input."""

    def by_length(self, total: Tensor) -> Tensor:
        """Divides each row's number by the row's length."""


class Slope(NamedTuple):
    """Each element's derivative is `factor / divisor`. The divisor is a total, and None stands for 1."""

    factor: Tensor | None = None
    divisor: Tensor | None = None


def quotient(dividend: Tensor, divisor: Tensor) -> Tensor:
    """Returns `dividend / divisor`, correctly rounded.

    On a GPU, Inductor rounds only a float64 division correctly, so a call that is being traced uses that.
    """
    result = dividend / divisor
    dtype = result.dtype  # Dynamo cannot trace `torch.result_type`.
    traced = torch.compiler.is_compiling() or type(dividend) is not Tensor
    if not traced or not dividend.is_cuda or dtype == torch.float64:
        return result
    return (dividend.to(dtype).double() / divisor.to(dtype).double()).float().to(dtype)


def divided_by_count(total: Tensor, count: int) -> Tensor:
    """Returns `total / count` with the CPU's bits. Given a number, a GPU would multiply by its reciprocal."""
    if not total.is_cuda:
        return total / count
    wide = total.to(widened(total.dtype))
    return quotient(wide, torch.full_like(wide, count)).to(total.dtype)


def _extreme(call: Reduced) -> Slope:
    """Returns the slope of a maximum or a minimum, which the elements that equal it share evenly."""
    ties = call.input == call.broadcast(call.result)
    return Slope(ties, call.reduce("sum", ties))


def _sum_of_others(call: Reduced, values: Tensor) -> Tensor:
    """Returns, for each element, the sum of the other values in its row."""
    return call.expand(call.reduce("sum", values)) - values


def _product_of_other_zeros(call: Reduced, zeros: Tensor, count: Tensor) -> Tensor:
    """Returns, for each element, the product of the `count` other zeros in its row.

    Its value is 1 or 0. It is written as a polynomial in the zeros, so that its first two derivatives by them
    are right. `zeros` is the input where that is zero, and the constant 0 elsewhere.

    For example, if the other zeros are a and b, their product is ((a + b)^2 - (a^2 + b^2)) / 2.
    """
    total = _sum_of_others(call, zeros)
    product_of_two = (total * total - _sum_of_others(call, zeros * zeros)) / 2
    of_several = torch.where(count == 2, product_of_two, 0)
    return torch.where(count == 0, 1, torch.where(count == 1, total, of_several))


def _scaled_product(call: Reduced, nonzeros: Tensor) -> tuple[Tensor, Tensor | int]:
    """Returns each row's product as a total and a scale to multiply it by.

    The product itself may overflow or underflow although its quotients by the elements do not. Such rows are
    multiplied in float64, and scaled into range.
    """
    product = partial(call.reduce, "prod")
    if nonzeros.dtype == torch.float64:
        return product(nonzeros), 1
    limits, magnitude = torch.finfo(nonzeros.dtype), product(nonzeros).abs()
    # A denormal product is accurate enough as long as it keeps half of its significant bits.
    in_range = call.broadcast((magnitude >= limits.tiny * math.sqrt(limits.eps)) & (magnitude <= limits.max))
    # Each row is multiplied in only one of the two dtypes, and its product in the other is 1.
    narrow = product(torch.where(in_range, nonzeros, 1))
    wide = product(torch.where(in_range, 1, nonzeros), torch.float64)
    magnitude = wide.detach().abs()
    scale = magnitude / magnitude.clamp(2 * limits.tiny, limits.max / 2)
    scale = converted(scale.clamp(limits.tiny * limits.eps, limits.max), narrow.dtype)
    return narrow * converted(wide / scale, narrow.dtype), call.broadcast(scale)


def _count_others(call: Reduced, marked: Tensor) -> Tensor:
    """Returns, for each element, how many others in its row are marked. It is a uint8, exact up to 2."""
    return call.broadcast(call.reduce("sum", marked).clamp(max=4).byte()) - marked.byte()


def _not_finite(values: Tensor) -> Tensor:
    """Returns `~values.isfinite()`, without the copy of the values that `isfinite` makes."""
    return ~((values > -math.inf) & (values < math.inf))


def _product(call: Reduced) -> Slope:
    """Returns the slope of a product, which for each element is the product of the others in its row."""
    input = converted(call.input, call.result.dtype)
    other_zeros = _count_others(call, input == 0)
    # Zeros are replaced by 1 at first, so that the product can be divided by each element. `others` is
    # reassigned at each step, which frees the tensor of the step before.
    others = torch.where(input == 0, 1, input)
    product, scale = _scaled_product(call, others)
    others = quotient(call.expand(product), others)
    # If another element is zero and all others are finite, their product is zero, even if it overflowed here.
    others.masked_fill_(
        _not_finite(others) & (other_zeros > 0) & (_count_others(call, _not_finite(input)) == 0), 0
    )
    if may_be_differentiated([input]):
        others = others * _product_of_other_zeros(call, torch.where(input == 0, input, 0), other_zeros)
    else:
        others.mul_(other_zeros.logical_not_())
    return Slope(others * scale)


def _norm(call: Reduced) -> Slope:
    """Returns the slope of the 1-norm, the 2-norm or the inf-norm. The slope is 0 where the norm is 0."""
    input, norm = call.input.to(call.result.dtype), call.result
    if call.ord == 1:
        return Slope(input.sgn())
    if call.ord == 2:
        divisor = call.expand(norm.masked_fill(norm == 0, 1))
        return Slope(quotient(input, divisor).masked_fill(call.broadcast(norm == 0), 0))
    ties = (input.abs() == call.broadcast(norm)) | input.isnan()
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

# The reductions whose slopes need the values of the result or of the input, which autograd must then save.
USE_THE_RESULT = ("amax", "amin", "vector_norm")
USE_THE_INPUT = (*USE_THE_RESULT, "nansum", "prod")


def _divided(total: Tensor, count: Tensor, unrounded: Callable[[], Tensor]) -> Tensor:
    """Returns `total / count` as torch would. Where float16 overflows, it divides `unrounded()` instead."""
    if total.dtype != torch.float16:
        return quotient(total, count)
    overflows = total.isinf() | count.half().isinf()
    return torch.where(overflows, quotient(unrounded(), count).half(), quotient(total, count))


def gradient(name: str, call: Reduced, grad: Tensor) -> Tensor:
    """Returns the gradient of the input. `grad` is the result's gradient, with the reduced dims kept."""
    factor, divisor = SLOPES[name](call)
    if factor is None:
        # As in torch 2.11, a sum's gradient is a broadcast view, and a mean's can be written to.
        return call.expand(call.by_length(grad)).contiguous() if name == "mean" else call.expand(grad)
    if divisor is not None:
        return call.expand(_divided(grad, divisor, lambda: grad.float())) * factor
    return call.expand(grad) * factor


def tangent_of_result(name: str, call: Reduced, tangent: Tensor) -> Tensor:
    """Returns the result's tangent, with the reduced dims kept. `tangent` is the input's."""
    factor, divisor = SLOPES[name](call)
    if factor is not None:
        tangent = torch.where(factor, tangent, 0) if factor.dtype == torch.bool else tangent * factor
    # A mean divides before it rounds, so that a 16-bit total cannot overflow.
    reduce = partial(call.reduce, "mean" if name == "mean" else "sum", tangent)
    total = reduce(call.result.dtype)
    return total if divisor is None else _divided(total, divisor, lambda: reduce(torch.float32))
