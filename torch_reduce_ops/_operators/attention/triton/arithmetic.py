"""The arithmetic that attention's Triton kernels share: products, scores and dropout.

There are two kinds of arithmetic. `OPTIONS.fast` is for 16-bit floats on a GPU. It multiplies the scores by
log2(e), so that the GPU's `exp2` instruction gives their exponential, and it rounds the softmax's weights to
16 bits for the tensor cores. Without it, every step is bitwise equal to the CPU's.
"""

# mypy: disable-error-code="no-untyped-def"
import math

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.elementary import exp, tanh
from torch_reduce_ops._backends.triton.reducers import multiply, narrow

from .. import dropout

HIDDEN = tl.constexpr(-math.inf)  # The score of a key that is not seen.
_LOG2_E = tl.constexpr(math.log2(math.e))
_QUERY_STEP, _KEY_STEP, _SECOND_QUERY_STEP, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(
    tl.constexpr,
    (
        dropout.QUERY_STEP,
        dropout.KEY_STEP,
        dropout.SECOND_QUERY_STEP,
        dropout.FIRST_MULTIPLIER,
        dropout.SECOND_MULTIPLIER,
    ),
)


@triton.jit
def float_from_bits(bits):
    return tl.cast(bits, tl.int32).to(tl.float32, bitcast=True)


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
    """Multiplies what a mask adds, or a sink, by log2(e) if FAST, to match `score_exp`."""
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


@triton.jit
def _fast_tanh(x):
    """Returns tanh(x) to about five digits. The GPU's own instruction gives only three."""
    near_zero = tl.fma(multiply(x, x), multiply(x, -1 / 3), x)
    elsewhere = 1.0 - tl.fdiv(2.0, 1.0 + tl.exp2(multiply(x, 2 * _LOG2_E)))
    return tl.where(tl.abs(x) < 1 / 16, near_zero, elsewhere)


@triton.jit
def scores_of(products, factors, OPTIONS: tl.constexpr):
    """Returns the scores before any mask, and the tanh inside them. Without a soft cap, ignore the second."""
    if OPTIONS.softcap:
        scaled = multiply(
            multiply(products, float_from_bits(factors.scale)), float_from_bits(factors.inverse_softcap)
        )
        capped = _fast_tanh(scaled) if OPTIONS.fast else tanh(scaled)
        return multiply(capped, float_from_bits(factors.softcap)), capped
    else:
        return multiply(products, float_from_bits(factors.score_scale)), products


@triton.jit
def is_kept(seed, query_index, key_index, threshold):
    """Returns whether dropout keeps each weight, by the hash of ../dropout.py. The arguments broadcast."""
    query, key = query_index.to(tl.uint32), key_index.to(tl.uint32)
    mixed = (seed.to(tl.uint32) + query * _QUERY_STEP) + key * _KEY_STEP
    mixed = (mixed ^ (mixed >> 16)) * _FIRST_MULTIPLIER + (
        (seed >> 32).to(tl.uint32) + query * _SECOND_QUERY_STEP
    )
    return (mixed ^ (mixed >> 15)) * _SECOND_MULTIPLIER >= tl.cast(threshold, tl.int32).to(
        tl.uint32, bitcast=True
    )


@triton.jit
def products_gradient(weights, weights_grad, delta, kept, capped, factors, OPTIONS: tl.constexpr):
    """Returns the gradient of the scaled products, given that of the weights after dropout."""
    if OPTIONS.dropout:
        weights_grad = tl.where(kept, multiply(weights_grad, float_from_bits(factors.dropout)), 0.0)
    gradient = weights * (weights_grad - delta)
    if OPTIONS.softcap:
        gradient *= 1.0 - multiply(capped, capped)
    return gradient
