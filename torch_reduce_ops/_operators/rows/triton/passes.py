"""The passes that a formula makes over a tile of rows. Each reads longer rows again.

A pass applies `F(x, grad, weight, bias, column, s)` to the elements, where `s` is a tuple of what is
known of each row so far. The compiler drops the loads that `F` does not use.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.reducers import COMBINES, narrow, widen
from torch_reduce_ops._backends.triton.trees import reduce_tile
from torch_reduce_ops._core.recipe import Combine

STREAMED, HAS_GRAD, HAS_WEIGHT, HAS_BIAS, HAS_PARAMETER_GRADS = (tl.constexpr(1 << bit) for bit in range(5))
_ADD, _MAX = COMBINES[Combine.ADD], COMBINES[Combine.MAX]


@triton.jit
def locate(tensors, wanted):
    """What the passes take of those rows; their results; and which exist. The rest repeat the last."""
    input, grad, weight, bias, out, count, length, input_stride, grad_stride, lanes = tensors
    index = tl.minimum(wanted, count - 1)
    rows = input + index * input_stride, grad + index * grad_stride, weight, bias, length, lanes
    return rows, out + index * length, wanted < count


@triton.jit
def evaluate(rows, start, F: tl.constexpr, s, FLAGS: tl.constexpr):
    inputs, grads, weights, biases, length, lanes = rows
    column = start + lanes
    inside = column < length
    x = widen(tl.load(inputs + column, inside, 0.0), tl.float32)
    # A missing weight is 1, and a missing bias -0.0, which change no bit.
    grad, weight = x, tl.full(lanes.shape, 1.0, tl.float32)
    bias = tl.full(lanes.shape, -(2**31), tl.int32).to(tl.float32, bitcast=True)
    if HAS_GRAD & FLAGS:
        grad = widen(tl.load(grads + column, inside, 0.0), tl.float32)
    if HAS_WEIGHT & FLAGS:
        weight = widen(tl.load(weights + column, inside, 0.0), tl.float32)
    if HAS_BIAS & FLAGS:
        bias = widen(tl.load(biases + column, inside, 0.0), tl.float32)
    return F(x, grad, weight, bias, column, s), inside


@triton.jit
def _with_tile(total, rows, start, F: tl.constexpr, s, SUMS: tl.constexpr, FLAGS: tl.constexpr):
    values, inside = evaluate(rows, start, F, s, FLAGS)
    if SUMS:
        return total + reduce_tile(tl.where(inside, values, 0.0), rows[5], _ADD, True, False)[0][:, None]
    else:
        values = tl.where(inside, values, float("-inf"))
        return _MAX(total, reduce_tile(values, rows[5], _MAX, False, False)[0][:, None])


@triton.jit
def _reduce(rows, F: tl.constexpr, s, SUMS: tl.constexpr, FLAGS: tl.constexpr):
    total, start = tl.full(rows[0].shape, 0.0 if SUMS else float("-inf"), tl.float32), tl.cast(0, tl.int64)
    if STREAMED & FLAGS:
        while start < rows[4]:
            total = _with_tile(total, rows, tl.multiple_of(start, rows[5].shape[1]), F, s, SUMS, FLAGS)
            start += rows[5].shape[1]
    else:
        total = _with_tile(total, rows, start, F, s, SUMS, FLAGS)
    return total


@triton.jit
def row_sum(rows, F: tl.constexpr, s, FLAGS: tl.constexpr):
    return _reduce(rows, F, s, True, FLAGS)


@triton.jit
def row_max(rows, F: tl.constexpr, s, FLAGS: tl.constexpr):
    return _reduce(rows, F, s, False, FLAGS)


@triton.jit
def _write_tile(rows, start, outs, present, F: tl.constexpr, s, FLAGS: tl.constexpr):
    values, inside = evaluate(rows, start, F, s, FLAGS)
    tl.store(outs + (start + rows[5]), narrow(values, outs.dtype.element_ty), inside & present)


@triton.jit
def write(rows, outs, present, F: tl.constexpr, s, FLAGS: tl.constexpr):
    start = tl.cast(0, tl.int64)
    if STREAMED & FLAGS:
        while start < rows[4]:
            _write_tile(rows, tl.multiple_of(start, rows[5].shape[1]), outs, present, F, s, FLAGS)
            start += rows[5].shape[1]
    else:
        _write_tile(rows, start, outs, present, F, s, FLAGS)
