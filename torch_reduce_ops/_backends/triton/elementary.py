"""Our own `exp`, `log` and `tanh`, and correctly rounded quotients and roots, in Triton.

Triton's own are approximate, so their bits would differ from a CPU's. The three make the same steps as
those in _core/elementary.py, which derives the constants. A constant that ends in _HIGH or _LOW is one of two
floats whose sum is ln(2) to extra precision.
"""

# mypy: disable-error-code="no-untyped-def"
import math

import torch
import triton
import triton.language as tl

from torch_reduce_ops._core import elementary

from .reducers import INTERPRETED, multiply

_LOG2_E, _LN2_HIGH, _LN2_LOW = map(tl.constexpr, (elementary.LOG2_E, *elementary.EXP_LN2))
# `exp` builds its power of two 2^EXP_HEADROOM times too large, so that the power is never denormal. The
# coefficients of its polynomial are scaled down by the same factor.
_C6, _C5, _C4, _C3, _C2, _C1, _C0 = (
    tl.constexpr(value * 2.0**-elementary.EXP_HEADROOM) for value in elementary.EXP_COEFFICIENTS
)
_LOWEST, _SHIFT = map(tl.constexpr, (elementary.LOWEST_EXP_ARGUMENT, elementary.EXP_SHIFT))
_SHORT_LN2_HIGH, _SHORT_LN2_LOW = map(tl.constexpr, elementary.SHORT_LN2[torch.float32])
_DOUBLE_LN2_HIGH, _DOUBLE_LN2_LOW = map(tl.constexpr, elementary.SHORT_LN2[torch.float64])
_TANH_SERIES_LIMIT = tl.constexpr(elementary.TANH_SERIES_LIMIT)
_TANH_TERMS = tl.constexpr(len(elementary.TANH_COEFFICIENTS[torch.float32]))
_DOUBLE_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def divide(a, b):
    """Returns `a / b`, correctly rounded. Triton's own `/` is approximate in float32."""
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def square_root(x):
    """Returns the correctly rounded root. Triton's own `sqrt` is approximate in float32."""
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)


@triton.jit
def fma(a, b, c):
    """Returns the float32 `a * b + c`, rounded once."""
    if INTERPRETED:
        # The interpreter's `tl.fma` rounds twice. Here the product is exact in float64, and `error` is the
        # sum's rounding error. An inexact sum is moved to the neighbour whose last bit is odd ("round to
        # odd"), after which rounding it to float32 gives the same as one rounding.
        product, addend = a.to(tl.float64) * b, tl.zeros(a.shape, tl.float64) + c
        total = product + addend
        from_addend = total - product
        error = (product - (total - from_addend)) + (addend - from_addend)
        bits = total.to(tl.int64, bitcast=True)
        step = tl.where((error > 0) == (total > 0), 1, -1)
        bits = tl.where((tl.abs(error) > 0) & ((bits & 1) == 0), bits + step, bits)
        return bits.to(tl.float64, bitcast=True).to(tl.float32)
    else:
        return tl.fma(a, b, c)


@triton.constexpr_function
def _inverse_factorial(n):
    return 1 / math.factorial(n)


@triton.jit
def _exp_of_doubles(x):
    x = tl.where(x < -746.0, -746.0, x)
    n = (x * _DOUBLE_LOG2_E + 1.5 * 2**52) - 1.5 * 2**52  # Rounded to an integer.
    r = (x - n * _DOUBLE_LN2_HIGH) - n * _DOUBLE_LN2_LOW
    series = tl.zeros_like(r) + _inverse_factorial(13)
    for degree in tl.static_range(12, 1, -1):
        series = series * r + _inverse_factorial(degree)
    # The low bits of this are the biased exponent of 2^(n + 53).
    biased = (n + (1.5 * 2**52 + 1023 + 53)).to(tl.int64, bitcast=True)
    return (1.0 + (r + r * r * series)) * 2.0**-53 * (biased << 52).to(tl.float64, bitcast=True)


@triton.jit
def exp(x):
    """Returns exp(x), for x <= 0 or NaN.

    It writes x as n * ln(2) + r with an integer n, and multiplies a polynomial for exp(r) by 2^n. Adding
    _SHIFT rounds x / ln(2) to n, and leaves the power's biased exponent in the low bits of `shifted`.
    """
    if x.dtype == tl.float64:
        return _exp_of_doubles(x)
    else:
        x = tl.maximum(x, _LOWEST, propagate_nan=tl.PropagateNan.ALL)
        shifted = fma(x, _LOG2_E, _SHIFT)
        n = shifted - _SHIFT
        r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
        p = fma(fma(fma(fma(r, _C6, _C5), r, _C4), r, _C3), r, _C2)
        p = fma(fma(p, r, _C1), r, _C0)
        return multiply(p, (shifted.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True))


@triton.jit
def log(x):
    """Returns log(x), for finite x >= 1 or NaN.

    It writes x as 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Then log(1 + f) is 2 * atanh(z)
    for z = f / (f + 2), which is summed as a series.
    """
    DOUBLE: tl.constexpr = x.dtype == tl.float64
    MANTISSA_BITS: tl.constexpr = 52 if DOUBLE else 23
    SQRT_HALF_BITS: tl.constexpr = 0x3FE6A09E667F3BCD if DOUBLE else 0x3F3504F3
    HIGH: tl.constexpr = _DOUBLE_LN2_HIGH if DOUBLE else _SHORT_LN2_HIGH
    LOW: tl.constexpr = _DOUBLE_LN2_LOW if DOUBLE else _SHORT_LN2_LOW
    bits = x.to(tl.int64 if DOUBLE else tl.int32, bitcast=True)
    n = (bits - SQRT_HALF_BITS) >> MANTISSA_BITS
    f = (bits - (n << MANTISSA_BITS)).to(x.dtype, bitcast=True) - 1.0
    z = divide(f, f + 2.0)
    z_squared, series = multiply(z, z), tl.zeros_like(z)
    for term in tl.static_range(11 if DOUBLE else 4, 0, -1):
        series = multiply(z_squared, series + 2 / (2 * term + 1))
    exponent = n.to(x.dtype)  # Its product with the high part is exact.
    small = (f - multiply(z, f - series)) + multiply(exponent, tl.full(x.shape, LOW, x.dtype))
    return tl.where(x != x, x, small + exponent * HIGH)


@triton.constexpr_function
def _tanh_coefficient(index):
    return elementary.TANH_COEFFICIENTS[torch.float32][index]


@triton.jit
def tanh(x):
    """Returns tanh(x) in float32, from its Taylor series near zero, and elsewhere from `exp`."""
    magnitude = tl.abs(x)
    squared = multiply(magnitude, magnitude)
    series = tl.full(x.shape, _tanh_coefficient(_TANH_TERMS - 1), tl.float32)
    for index in tl.static_range(_TANH_TERMS - 2, -1, -1):
        series = multiply(series, squared) + _tanh_coefficient(index)
    near_zero, decay = magnitude + multiply(magnitude, multiply(squared, series)), exp(-2.0 * magnitude)
    result = tl.where(magnitude < _TANH_SERIES_LIMIT, near_zero, divide(1.0 - decay, 1.0 + decay))
    return tl.where(x < 0, -result, result)
