"""Fused multiply-adds, exactly, from torch operators that every device rounds alike."""

from __future__ import annotations

import math
from fractions import Fraction

import torch
from torch import Tensor

_SAFE_EXPONENT = 400  # Within it, no step of the float64 method overflows or underflows.


def _sum_and_error(a: Tensor, b: Tensor | float) -> tuple[Tensor, Tensor]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _sum_to_odd(a: Tensor, b: Tensor | float) -> Tensor:
    """In float64, rounded to odd, so that rounding it again does no harm."""
    total, error = _sum_and_error(a, b)
    even = total.view(torch.int64) & 1 == 0
    return torch.where(even & (error.abs() > 0), total.nextafter(error * math.inf), total)


def fma32(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    return _sum_to_odd(a.double() * b, c).float()


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each has at most 26 digits."""
    scaled = x * (2**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fma_of_fractions(a: float, b: float, c: float) -> float:
    """For finite factors that are not zero."""
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def fma64(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """By Boldo and Melquiond's method, and with fractions where that would leave the range."""
    product, (a_high, a_low), (b_high, b_low) = a * b, _halves(a), _halves(b)
    lost = (((a_high * b_high - product) + a_high * b_low) + a_low * b_high) + a_low * b_low
    total, error = _sum_and_error(product, c)
    exact_product = (a == 0) | (b == 0) | ~a.isfinite() | ~b.isfinite()
    result = torch.where(exact_product, total, total + _sum_to_odd(error, lost))
    extreme = [x.abs().log2().abs() > _SAFE_EXPONENT for x in (a, b, c)]
    risky = (extreme[0] | extreme[1] | (extreme[2] & (c != 0))) & ~exact_product
    terms = (x.expand_as(result)[risky].tolist() for x in (a, b, c))
    result[risky] = result.new_tensor([*map(_fma_of_fractions, *terms)])
    return result


def add_products(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, by one fused multiply-add for each product, in ascending order."""
    fma = fma64 if total.dtype == torch.float64 else fma32
    for column, row in zip(left.double().unbind(-1), right.double().unbind(-2), strict=True):
        total = fma(column.unsqueeze(-1), row.unsqueeze(-2), total)
    return total
