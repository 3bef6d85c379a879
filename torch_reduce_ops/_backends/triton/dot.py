"""A tile's matrix product, added to its accumulators in ascending order of the shared dim."""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl

from torch_reduce_ops._core.fused import add_products

from .reducers import INTERPRETED, widen


@triton.jit
def _compiled(left, right, total):
    if left.shape[1] == 1:
        return tl.fma(tl.broadcast_to(left, total.shape), tl.broadcast_to(right, total.shape), total)
    else:
        return tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)


def _interpreted(left, right, total):
    """The interpreter's own `tl.dot` is NumPy's, in no fixed order. This has the CPU's arithmetic."""
    tiles = (torch.tensor(widen(each, total.dtype).handle.data) for each in (total, left, right))
    return tl.tensor(type(total.handle)(add_products(*tiles).numpy(), total.handle.dtype), total.type)


dot = _interpreted if INTERPRETED else _compiled
