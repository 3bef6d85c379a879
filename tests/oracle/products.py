"""Matrix products, as docs/products.md writes them."""

import ctypes
import ctypes.util

import numpy as np
import torch

from .common import to_numpy, to_torch

RUN = 32768

_libm = ctypes.CDLL(ctypes.util.find_library("m"))
_fmaf, fma64 = (
    np.vectorize(ctypes.CFUNCTYPE(*[kind] * 4)((name, _libm)), [kind])
    for name, kind in (("fmaf", ctypes.c_float), ("fma", ctypes.c_double))
)


def fma(a, b, c):
    """In float32. A float64 sum does, unless it is inexact and rounding it again could go wrong."""
    product = a.astype(np.float64) * b
    total = product + c
    result, risky = total.astype(np.float32), total.view(np.int64) & (2**28 - 1) == 0
    risky &= np.isfinite(total) & ((total - product != c) | (total - c != product))
    if risky.any():
        result[risky] = _fmaf(*(np.broadcast_to(each, total.shape)[risky] for each in (a, b, c)))
    return result


def wide(tensor):
    return to_numpy(tensor).astype(np.float64 if tensor.dtype == torch.float64 else np.float32)


def zeros_for(left, right):
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return np.zeros((*batch, left.shape[-2], right.shape[-1]), left.dtype)


def chain(left, right, total=None):
    """One fused multiply-add for each product."""
    total = zeros_for(left, right) if total is None else total
    for k in range(left.shape[-1]):
        total = (fma64 if left.dtype == np.float64 else fma)(
            left[..., k, None], right[..., None, k, :], total
        )
    return total


def hopper(left, right, dtype):
    """An H100's tensor cores, after the description in Microsoft's MMA-Sim. For finite values.

    Sixteen exact products (or eight of TF32) and the accumulator are cut toward zero at 25 bits below the
    largest exponent, and added. The sum is cut toward zero to float32.
    """

    def exponent(x, tiny):
        return np.where(x == 0, -1000, np.frexp(np.maximum(np.abs(x), tiny))[1] - 1)

    total, tiny = zeros_for(left, right).astype(np.float64), torch.finfo(dtype).tiny
    group = 32 // dtype.itemsize
    for k in range(0, left.shape[-1], group):
        a = left[..., :, k : k + group, None].astype(np.float64)
        b = right[..., None, k : k + group, :].astype(np.float64)
        largest = np.maximum((exponent(a, tiny) + exponent(b, tiny)).max(-2), exponent(total, 2.0**-126))
        unit = 2.0 ** (np.maximum(largest, -300) - 25)
        total = (np.trunc(a * b / unit[..., None, :]).sum(-2) + np.trunc(total / unit)) * unit
        unit = 2.0 ** (np.maximum(exponent(total, 2.0**-126), -126) - 23)
        total = np.trunc(total / unit) * unit
    return total.astype(np.float32) + np.float32(0)


def to_tf32(values):
    """Rounds normal numbers to 11 significant bits, with ties to even."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11).astype(np.float32)


def tf32_matmul(input, other):
    """A product of two matrices with TF32. Triton's interpreter has no tensor cores, and only rounds."""
    left, right = to_tf32(wide(input)), to_tf32(wide(other))
    return torch.from_numpy(hopper(left, right, input.dtype) if input.is_cuda else chain(left, right))


def on_tensor_cores(tensor):
    return tensor.is_cuda and tensor.itemsize == 2


@np.errstate(all="ignore")
def accumulated(input, other):
    """The wide total, before the bias and the rounding."""
    left, right = np.atleast_2d(wide(input)), wide(other)[:, None] if other.dim() == 1 else wide(other)
    total = None
    for start in range(0, max(left.shape[-1], 1), RUN):
        run = left[..., start : start + RUN], right[..., start : start + RUN, :]
        run = hopper(*run, input.dtype) if on_tensor_cores(input) else chain(*run)
        total = run if total is None else total + run
    return total.squeeze((-2,) * (input.dim() == 1) + (-1,) * (other.dim() == 1))


@np.errstate(all="ignore")
def matmul(input, other, bias=None):
    total = accumulated(input, other)
    return to_torch(total if bias is None else total + wide(bias), input.dtype)


@np.errstate(all="ignore")
def scaled_product(bias, input, other, beta, alpha):
    """What torch's `addmm`, `addmv` and `baddbmm` give under `invariant`."""
    total = accumulated(input, other)
    number = total.dtype.type
    return to_torch(total * number(alpha) + wide(bias) * number(beta), input.dtype)


EXPECTED = {"matmul": matmul, "linear": lambda input, weight, bias=None: matmul(input, weight.t(), bias)}
