"""`dot(left, right, total)`, which returns `total + left @ right` for tiles inside a Triton kernel.

Each result takes its products in ascending order of the shared dim, so the tiles' sizes change no bit.
float32 and float64 round as a chain of fused multiply-adds does, and never use TF32. 16-bit floats go through
the tensor cores, which add sixteen products at a time.
"""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl

from torch_reduce_ops._core.fused import add_products

from .reducers import INTERPRETED, widen


@triton.jit
def _compiled_dot(left, right, total):
    # A planner keeps float64 off the tensor cores by choosing tiles whose shared (K) dim has one element.
    if left.shape[1] == 1:
        return tl.fma(tl.broadcast_to(left, total.shape), tl.broadcast_to(right, total.shape), total)
    else:
        return tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)


def _interpreted_dot(left, right, total):
    """Computes `dot` with the `cpu` backend's arithmetic.

    The interpreter's own `tl.dot` calls NumPy, whose order of additions is unspecified.
    """
    tiles = (torch.tensor(widen(tile, total.dtype).handle.data) for tile in (total, left, right))
    return tl.tensor(type(total.handle)(add_products(*tiles).numpy(), total.handle.dtype), total.type)


dot = _interpreted_dot if INTERPRETED else _compiled_dot
