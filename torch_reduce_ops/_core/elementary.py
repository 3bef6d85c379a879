"""Our own `exp`, `log` and `tanh`, in elementwise torch operators that every device rounds alike.

A library's results differ between processors. Here each step is one IEEE operation. docs/rows.md lists the
steps, and csrc/common/elementary.h and _backends/triton/elementary.py make the same ones.

`exp` splits x into n * ln(2) + r with an integer n, and returns 2^n times a polynomial in r. `log` splits x
into 2^n * (1 + f), and adds n * ln(2) to a series for log(1 + f).
"""

from __future__ import annotations

import math
from fractions import Fraction

import torch
from torch import Tensor

from .fused import fma32

LOG2_E = float.fromhex("0x1.715476p0")

EXP_LN2 = float.fromhex("0x1.62e43p-1"), float.fromhex("-0x1.05c61p-29")
"""ln(2) as the sum of a high and a low part, for `exp` in float32."""

SHORT_LN2 = {
    torch.float32: (float.fromhex("0x1.62e4p-1"), float.fromhex("0x1.7f7d1cp-20")),
    torch.float64: (float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")),
}
"""ln(2) as (high, low), where the high part has so few digits that its product with an exponent is exact."""

EXP_COEFFICIENTS = [
    float.fromhex(text)
    for text in (
        "0x1.6a242cp-10",
        "0x1.1239e8p-7",
        "0x1.5558f2p-5",
        "0x1.555492p-3",
        "0x1.fffffcp-2",
        "1",
        "1",
    )
]
"""The polynomial of `exp` in float32, from degree 6 down to 0."""

LOWEST_EXP_ARGUMENT = -104.5
"""From here down, `exp` rounds to 0 in float32."""

EXP_HEADROOM = 24
"""`exp` makes its power of two 2^24 too large, so that the power is never a denormal itself."""

EXP_SHIFT = 1.5 * 2**23 + 127 + EXP_HEADROOM
"""Adding this to a small float32 rounds it to an integer n, since floats near 1.5 * 2^23 are 1 apart.

The sum's low bits then hold n + 127 + EXP_HEADROOM. Shifted left by 23, they are the float 2^(n + 24).
"""


def _tanh_series(terms: int) -> list[float]:
    """Returns the coefficients of x^3, x^5 and so on in tanh's Taylor series, which obeys t' = 1 - t^2."""
    odd = [Fraction(1)]
    for n in range(1, terms + 1):
        odd.append(-sum((odd[k] * odd[n - 1 - k] for k in range(n)), Fraction(0)) / (2 * n + 1))
    return [float(coefficient) for coefficient in odd[1:]]


TANH_COEFFICIENTS = {torch.float32: _tanh_series(7), torch.float64: _tanh_series(16)}
TANH_SERIES_LIMIT = 0.5
"""Below this magnitude `tanh` sums its series, since 1 - exp(-2x) would lose digits."""


def _exp_of_doubles(x: Tensor) -> Tensor:
    """Returns `exp` in float64, from a Taylor series. 2^n is made 2^53 too large, to avoid a denormal."""
    ln2_high, ln2_low = SHORT_LN2[torch.float64]
    x = x.clamp(min=-746)
    n = (x * math.log2(math.e)).round()
    r = (x - n * ln2_high) - n * ln2_low
    series = torch.full_like(r, 1 / math.factorial(13))
    for degree in range(12, 1, -1):
        series = series * r + 1 / math.factorial(degree)
    power = ((n.nan_to_num().long() + (1023 + 53)) << 52).view(torch.float64)
    return (1 + (r + r * r * series)) * 2.0**-53 * power


def exp(x: Tensor) -> Tensor:
    """Returns exp(x) in float32 or float64, for x <= 0 or NaN."""
    if x.dtype == torch.float64:
        return _exp_of_doubles(x)
    ln2_high, ln2_low = EXP_LN2
    x = x.clamp(min=LOWEST_EXP_ARGUMENT)
    shifted = fma32(x, LOG2_E, EXP_SHIFT)
    n = shifted - EXP_SHIFT
    r = fma32(n, -ln2_low, fma32(n, -ln2_high, x))
    polynomial = torch.full_like(r, EXP_COEFFICIENTS[0])
    for coefficient in EXP_COEFFICIENTS[1:]:
        polynomial = fma32(polynomial, r, coefficient)
    return polynomial * 2.0**-EXP_HEADROOM * (shifted.view(torch.int32) << 23).view(torch.float32)


def log(x: Tensor) -> Tensor:
    """Returns log(x) in float32 or float64, for finite x >= 1 or NaN."""
    integer, mantissa_bits, terms = (
        (torch.int64, 52, 11) if x.dtype == torch.float64 else (torch.int32, 23, 4)
    )
    bits, (ln2_high, ln2_low) = x.view(integer), SHORT_LN2[x.dtype]
    # This choice of n puts 1 + f between sqrt(1/2) and sqrt(2). For x = 6, n is 3 and 1 + f is 0.75.
    n = (bits - x.new_full((), math.sqrt(0.5)).view(integer)) >> mantissa_bits
    f = (bits - (n << mantissa_bits)).view(x.dtype) - 1
    # log(1 + f) is 2 * atanh(z), which has a series in z * z.
    z = f / (f + 2)
    z_squared, series = z * z, torch.zeros_like(z)
    for term in range(terms, 0, -1):
        series = z_squared * (series + 2 / (2 * term + 1))
    n = n.to(x.dtype)
    return torch.where(x.isnan(), x, ((f - z * (f - series)) + n * ln2_low) + n * ln2_high)


def tanh_near_zero(x: Tensor) -> Tensor:
    """Returns tanh(x) from its Taylor series, for magnitudes below TANH_SERIES_LIMIT."""
    *others, last = TANH_COEFFICIENTS[x.dtype]
    squared, series = x * x, torch.full_like(x, last)
    for coefficient in reversed(others):
        series = series * squared + coefficient
    return x + x * (squared * series)


def tanh(x: Tensor) -> Tensor:
    """Returns tanh(x) in float32 or float64. docs/attention.md lists its steps."""
    magnitude = x.abs()
    decay, is_small = exp(-2 * magnitude), magnitude < TANH_SERIES_LIMIT
    return torch.where(is_small, tanh_near_zero(magnitude), (1 - decay) / (1 + decay)).copysign(x)
