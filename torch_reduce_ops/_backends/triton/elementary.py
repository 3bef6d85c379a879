"""The float32 `exp` and `log` of docs/rows.md, in Triton."""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl

from torch_reduce_ops._core.elementary import EXP_COEFFICIENTS, LN2, LOG2_E, SHORT_LN2

from .reducers import INTERPRETED, multiply

_LOG2_E, _LN2_HIGH, _LN2_LOW = map(tl.constexpr, (LOG2_E, *LN2))
_C6, _C5, _C4, _C3, _C2 = map(tl.constexpr, EXP_COEFFICIENTS[:5])
_SHORT_LN2_HIGH, _SHORT_LN2_LOW = map(tl.constexpr, SHORT_LN2[torch.float32])
_SHIFT = tl.constexpr(1.5 * 2**23 + 127)


@triton.jit
def _fma(a, b, c):
    if INTERPRETED:
        # The interpreter's own rounds twice. Rounding the float64 sum to odd mends that.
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


@triton.jit
def exp(x):
    """For x <= 0, or NaN."""
    x = tl.maximum(x, -88.0, propagate_nan=tl.PropagateNan.ALL)
    shifted = _fma(x, _LOG2_E, _SHIFT)
    n = shifted - _SHIFT
    r = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))
    p = _fma(_fma(_fma(_fma(r, _C6, _C5), r, _C4), r, _C3), r, _C2)
    p = _fma(_fma(p, r, 1.0), r, 1.0)
    return multiply(p, (shifted.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True))


@triton.jit
def log(x):
    """For finite x >= 1, or NaN."""
    bits = x.to(tl.int32, bitcast=True)
    n = (bits - 0x3F3504F3) >> 23
    f = (bits - (n << 23)).to(tl.float32, bitcast=True) - 1.0
    z = tl.div_rn(f, f + 2.0)
    w, series = multiply(z, z), tl.zeros_like(z)
    for term in tl.static_range(4, 0, -1):
        series = multiply(w, series + 2 / (2 * term + 1))
    exponent = n.to(tl.float32)  # Its product with the high part is exact.
    small = (f - multiply(z, f - series)) + multiply(exponent, tl.full(x.shape, _SHORT_LN2_LOW, tl.float32))
    return tl.where(x != x, x, small + exponent * _SHORT_LN2_HIGH)
