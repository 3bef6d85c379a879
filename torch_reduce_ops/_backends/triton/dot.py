"""`dot(left, right, total)`, which returns `total + left @ right` for tiles inside a Triton kernel.

Each result takes its products in ascending order of the shared dim, so the tiles' sizes change no bit.
float32 and float64 round as a chain of fused multiply-adds does. 16-bit floats go through the tensor cores,
which add sixteen products at a time. With TF32, float32 is rounded for them too, and they add eight.
"""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl

from torch_reduce_ops._core.fused import add_products, fma

from .reducers import INTERPRETED, widen

_BY_INTEGERS, _BY_INSTRUCTION = tl.constexpr(1), tl.constexpr(2)
ALREADY_TF32 = 3
"""The value of `dot`'s constant TF32 for operands that `to_tf32` has rounded before."""


def tf32_rounding(architecture: int) -> int:
    """Returns the value of `dot`'s constant TF32 that turns it on. From sm_90 on, one instruction rounds."""
    return int((_BY_INSTRUCTION if architecture >= 90 else _BY_INTEGERS).value)


@triton.jit
def to_tf32(values, TF32: tl.constexpr):
    """Rounds float32 to TF32, to nearest even as cuBLAS does. The tensor cores would only truncate."""
    if TF32 == _BY_INSTRUCTION:
        return tl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [values], tl.float32, True, 1)
    elif TF32 == _BY_INTEGERS:
        bits = values.to(tl.int32, bitcast=True)
        rounded = (bits + 0xFFF + ((bits >> 13) & 1)) & -0x2000
        return tl.where(values == values, rounded, 0x7FC00000).to(tl.float32, bitcast=True)
    else:
        return values


@triton.jit
def _compiled_dot(left, right, total, TF32: tl.constexpr = 0):
    if TF32:
        return tl.dot(to_tf32(left, TF32), to_tf32(right, TF32), total, input_precision="tf32")
    # A planner keeps float64 off the tensor cores by choosing tiles whose shared (K) dim has one element.
    elif left.shape[1] == 1:
        return _compiled_multiply_add(left, right, total)
    else:
        return tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)


def _interpreted_dot(left, right, total, TF32=0):
    """Computes `dot` with the `cpu` backend's arithmetic.

    The interpreter's own `tl.dot` calls NumPy, whose order of additions is unspecified.
    """
    if TF32:
        left, right = to_tf32(left, TF32), to_tf32(right, TF32)
    tiles = (torch.tensor(widen(tile, total.dtype).handle.data) for tile in (total, left, right))
    return tl.tensor(type(total.handle)(add_products(*tiles).numpy(), total.handle.dtype), total.type)


@triton.jit
def _compiled_multiply_add(left, right, total):
    return tl.fma(tl.broadcast_to(left, total.shape), tl.broadcast_to(right, total.shape), total)


def _interpreted_multiply_add(left, right, total):
    """The interpreter's own `tl.fma` rounds twice."""
    tiles = (torch.tensor(tile.handle.data) for tile in (left, right, total))
    return tl.tensor(type(total.handle)(fma(*tiles).numpy(), total.handle.dtype), total.type)


dot = _interpreted_dot if INTERPRETED else _compiled_dot
multiply_add = _interpreted_multiply_add if INTERPRETED else _compiled_multiply_add
"""Returns `total + left * right` for each element, rounded once. The factors are broadcast to `total`."""
