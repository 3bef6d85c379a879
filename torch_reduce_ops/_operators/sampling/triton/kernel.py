"""The kernel of `sample`, which makes the steps of reference.py and keeps the noise in registers.

In each turn of the loop, a thread calls the generator once, and scores four neighbouring logits with its
words. It remembers the best score that it has seen. The threads compare those only at the end of the row.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.elementary import fma
from torch_reduce_ops._backends.triton.reducers import multiply, widen

from .. import problem

_WORDS, _LN2, _SQRT_HALF_BITS = map(tl.constexpr, (problem.WORDS, problem.LN2, problem.SQRT_HALF_BITS))
_LARGEST_UNIFORM, _BAD_ROW = map(tl.constexpr, (problem.LARGEST_UNIFORM, problem.BAD_ROW))
_TERMS = tl.constexpr(len(problem.LOG_COEFFICIENTS))


@triton.constexpr_function
def _log_coefficient(index):
    return problem.LOG_COEFFICIENTS[index]


@triton.jit
def _log(x, x_minus_one):
    """Returns log(x), for x = 2^n * (1 + f). Where n is 0, f is `x_minus_one`, which may be more precise."""
    bits = x.to(tl.int32, bitcast=True)
    n = (bits - _SQRT_HALF_BITS) >> 23
    f = tl.where(n == 0, x_minus_one, (bits - (n << 23)).to(tl.float32, bitcast=True) - 1.0)
    polynomial = tl.full(x.shape, _log_coefficient(0), tl.float32)
    for index in tl.static_range(1, _TERMS):
        polynomial = fma(f, polynomial, tl.full(x.shape, _log_coefficient(index), tl.float32))
    return fma(f, polynomial, multiply(n.to(tl.float32), tl.full(x.shape, _LN2, tl.float32)))


@triton.jit
def _score(logit, word, temperature):
    """Returns the logit with its noise. A NaN becomes infinity, so that it wins and is noticed."""
    uniform = tl.minimum((word.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)
    exponential = -_log(1.0 - uniform, -uniform)
    score = logit - multiply(_log(exponential, exponential - 1.0), temperature)
    return tl.where(score != score, float("inf"), score)


@triton.jit
def sample_kernel(
    logits,
    seeds,
    positions,
    out,
    width,
    row_stride,
    seed_stride,
    position_stride,
    temperature_bits,
    THREADS: tl.constexpr,
):
    row, width = tl.program_id(0).to(tl.int64), tl.cast(width, tl.int32)
    logits += row * row_stride
    seed, position = tl.load(seeds + row * seed_stride), tl.load(positions + row * position_stride)
    zeros = tl.zeros((THREADS,), tl.uint32)
    position_low, position_high = zeros + position.to(tl.uint32), zeros + (position >> 32).to(tl.uint32)
    temperature = (
        (tl.zeros((THREADS,), tl.int32) + temperature_bits).to(tl.int32).to(tl.float32, bitcast=True)
    )

    best, best_index = tl.full((THREADS,), float("-inf"), tl.float32), tl.zeros((THREADS,), tl.int32)
    for first_group in range(0, tl.cdiv(width, _WORDS), THREADS):
        group = first_group + tl.arange(0, THREADS)
        words = tl.philox(seed, group.to(tl.uint32), zeros, position_low, position_high)
        for word in tl.static_range(_WORDS):
            index = group * _WORDS + word
            score = _score(
                widen(tl.load(logits + index, index < width), tl.float32), words[word], temperature
            )
            is_better = (score > best) & (index < width)
            best, best_index = tl.where(is_better, score, best), tl.where(is_better, index, best_index)

    row_best = tl.max(best)
    tl.device_assert(tl.abs(row_best) < float("inf"), _BAD_ROW)
    tl.store(out + row, tl.min(tl.where(best == row_best, best_index, width)))
