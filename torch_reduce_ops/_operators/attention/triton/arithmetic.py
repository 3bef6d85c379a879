"""The loads, stores and arithmetic that attention's Triton kernels share.

There are two kinds of arithmetic. FAST is for 16-bit floats on a GPU. It multiplies the scores by log2(e),
so that the GPU's `exp2` instruction gives their exponential, and it rounds the softmax's weights to 16 bits
for the tensor cores. Without FAST, every step is bitwise equal to the CPU's.
"""

# mypy: disable-error-code="no-untyped-def"
import math

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.elementary import exp
from torch_reduce_ops._backends.triton.reducers import multiply, narrow

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def float_from_bits(bits):
    return tl.cast(bits, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def load_rows(starts, present, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Loads a row of SIZE elements from each pointer, padded with zeros to WIDTH.

    A row for which `present` is false is not read, and comes back as zeros.
    """
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(starts[:, None] + columns, present[:, None] & (columns < SIZE), 0.0)


@triton.jit
def store_rows(starts, present, values, SIZE: tl.constexpr):
    """Rounds and stores the first SIZE elements of each row for which `present` is true."""
    columns = tl.arange(0, values.shape[1])[None, :]
    # Adding 0.0 turns -0.0 into +0.0. The sign could otherwise depend on how many masked keys were skipped.
    rounded = narrow(values + 0.0, starts.dtype.element_ty)
    tl.store(starts[:, None] + columns, rounded, present[:, None] & (columns < SIZE))


@triton.jit
def row_products(left, right):
    """Returns `left @ right.T`: the dot product of each row of one with each row of the other."""
    return dot(left, tl.trans(right), tl.zeros((left.shape[0], right.shape[0]), tl.float32))


@triton.jit
def add_weighted(total, weights, rows, FAST: tl.constexpr):
    """Returns `total + weights @ rows`."""
    if FAST:
        weights = narrow(weights, rows.dtype)
    return dot(weights, rows, total)


@triton.jit
def in_score_units(values, FAST: tl.constexpr):
    """Multiplies the scale, or an additive mask, by log2(e) if FAST, to match `score_exp`."""
    if FAST:
        values = multiply(values, tl.full(values.shape, _LOG2_E, tl.float32))
    return values


@triton.jit
def score_exp(values, FAST: tl.constexpr):
    """Returns the exponential of scores. If FAST, they must already include the factor log2(e)."""
    if FAST:
        return tl.exp2(values)
    else:
        return exp(values)
