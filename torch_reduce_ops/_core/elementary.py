"""The `exp` and `log` of docs/rows.md, in elementwise torch operators that every device rounds alike."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .fused import fma32

LOG2_E = float.fromhex("0x1.715476p0")
LN2 = float.fromhex("0x1.62e43p-1"), float.fromhex("-0x1.05c61p-29")
"""For `exp` in float32, as a sum of two."""

EXP_COEFFICIENTS = (
    *map(
        float.fromhex, ("0x1.6a242cp-10", "0x1.1239e8p-7", "0x1.5558f2p-5", "0x1.555492p-3", "0x1.fffffcp-2")
    ),
    1.0,
    1.0,
)
SHORT_LN2 = {
    torch.float32: (float.fromhex("0x1.62e4p-1"), float.fromhex("0x1.7f7d1cp-20")),
    torch.float64: (float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")),
}
"""The first part has so few digits that its product with an exponent is exact."""

LOWEST_EXP_ARGUMENT = -104.5
"""In float32. From here down, `exp` rounds to 0."""

EXP_HEADROOM = 24
"""`exp` multiplies by a power of two that is 2^24 too large, so that it is never a denormal itself."""

EXP_SHIFT = 1.5 * 2**23 + 127 + EXP_HEADROOM
"""Adding this rounds a float32 to an integer, and leaves that power's biased exponent in the low bits."""


def _exp_of_doubles(x: Tensor) -> Tensor:
    x, (high, low) = x.clamp(min=-746), SHORT_LN2[torch.float64]
    n = (x * math.log2(math.e)).round()
    r = (x - n * high) - n * low
    series = torch.full_like(r, 1 / math.factorial(13))
    for degree in range(12, 1, -1):
        series = series * r + 1 / math.factorial(degree)
    power = (n.nan_to_num().long() + (1023 + 53) << 52).view(torch.float64)
    return (1 + (r + r * r * series)) * 2.0**-53 * power


def exp(x: Tensor) -> Tensor:
    """For x <= 0, or NaN."""
    if x.dtype == torch.float64:
        return _exp_of_doubles(x)
    x = x.clamp(min=LOWEST_EXP_ARGUMENT)
    shifted = fma32(x, LOG2_E, EXP_SHIFT)
    n = shifted - EXP_SHIFT
    r = fma32(n, -LN2[1], fma32(n, -LN2[0], x))
    p = torch.full_like(r, EXP_COEFFICIENTS[0])
    for coefficient in EXP_COEFFICIENTS[1:]:
        p = fma32(p, r, coefficient)
    return p * 2.0**-EXP_HEADROOM * (shifted.view(torch.int32) << 23).view(torch.float32)


def log(x: Tensor) -> Tensor:
    """For finite x >= 1, or NaN."""
    integer, digits, terms = (torch.int64, 52, 11) if x.dtype == torch.float64 else (torch.int32, 23, 4)
    bits, (high, low) = x.view(integer), SHORT_LN2[x.dtype]
    n = bits - x.new_full((), math.sqrt(0.5)).view(integer) >> digits
    f = (bits - (n << digits)).view(x.dtype) - 1
    z = f / (f + 2)
    w, series = z * z, torch.zeros_like(z)
    for term in range(terms, 0, -1):
        series = w * (series + 2 / (2 * term + 1))
    n = n.to(x.dtype)
    return torch.where(x.isnan(), x, ((f - z * (f - series)) + n * low) + n * high)
