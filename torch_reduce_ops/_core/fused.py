"""Fused multiply-adds, `a * b + c` with one rounding, for the reference backend.

torch has no such operator. These are built from operators that every device rounds alike, so they give the
bits of the hardware's instruction anywhere.
"""

from __future__ import annotations

import math
from fractions import Fraction

import torch
from torch import Tensor

_SAFE_EXPONENT = 400  # For magnitudes between 2**-400 and 2**400, no step of `fma64` overflows or underflows.


def _two_sum(a: Tensor, b: Tensor | float) -> tuple[Tensor, Tensor]:
    """Returns the rounded sum and its exact rounding error, by Knuth's TwoSum."""
    total = a + b
    part_from_b = total - a
    return total, (a - (total - part_from_b)) + (b - part_from_b)


def _add_rounding_to_odd(a: Tensor, b: Tensor | float) -> Tensor:
    """Adds in float64. If the sum is inexact, returns whichever of its two neighbours has an odd last bit.

    That bit records that something was lost. So a later, coarser rounding is that of the exact sum.
    """
    total, error = _two_sum(a, b)
    is_even = (total.view(torch.int64) & 1) == 0
    return torch.where(is_even & (error.abs() > 0), total.nextafter(error * math.inf), total)


def fma32(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """Returns `a * b + c` for float32 values, rounded once. Their product is exact in float64."""
    return _add_rounding_to_odd(a.double() * b, c).float()


def _split_in_halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns (high, low) with `high + low == x`. Each has at most 26 bits, so their products are exact."""
    scaled = x * (2**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fma_with_fractions(a: float, b: float, c: float) -> float:
    """Returns `a * b + c` from exact rational arithmetic. The factors must be finite and not zero."""
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def fma64(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Returns `a * b + c` in float64, rounded once, by Boldo and Melquiond's method.

    The few elements that are too large or too small for it are computed with fractions.
    """
    product = a * b
    a_high, a_low = _split_in_halves(a)
    b_high, b_low = _split_in_halves(b)
    product_error = (((a_high * b_high - product) + a_high * b_low) + a_low * b_high) + a_low * b_low
    total, sum_error = _two_sum(product, c)
    product_is_exact = (a == 0) | (b == 0) | ~a.isfinite() | ~b.isfinite()
    result = torch.where(product_is_exact, total, total + _add_rounding_to_odd(sum_error, product_error))

    a_is_extreme, b_is_extreme, c_is_extreme = (x.abs().log2().abs() > _SAFE_EXPONENT for x in (a, b, c))
    is_unsafe = (a_is_extreme | b_is_extreme | (c_is_extreme & (c != 0))) & ~product_is_exact
    unsafe_operands = (x.expand_as(result)[is_unsafe].tolist() for x in (a, b, c))
    result[is_unsafe] = result.new_tensor(list(map(_fma_with_fractions, *unsafe_operands)))
    return result


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Returns `a * b + c`, rounded once to the dtype of `c`, which is float32 or float64."""
    return fma64(a, b, c) if c.dtype == torch.float64 else fma32(a, b, c)


def add_products(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Returns `total + left @ right`, by a fused multiply-add for each index of the shared dim, in order."""
    for column, row in zip(left.double().unbind(-1), right.double().unbind(-2), strict=True):
        total = fma(column.unsqueeze(-1), row.unsqueeze(-2), total)
    return total
