"""The passes that a formula makes over a tile of rows. Each reads longer rows again.

A pass applies `F(x, grad, weight, bias, column, s)` to the elements, where `s` is a tuple of what is
known of each row so far. The compiler drops the loads that `F` does not use.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.reducers import COMBINES, INTERPRETED, narrow, widen
from torch_reduce_ops._backends.triton.trees import reduce_tile
from torch_reduce_ops._core.recipe import Combine

STREAMED, HAS_GRAD, HAS_WEIGHT, HAS_BIAS, HAS_PARAMETER_GRADS = (tl.constexpr(1 << bit) for bit in range(5))
TAKES_MAX, MISALIGNED, LAST_PASS, BY_CHANNEL = (tl.constexpr(1 << bit) for bit in range(5, 9))
_NEIGHBOURS = tl.constexpr(2 if INTERPRETED else 8)  # The interpreter is slow at each.
_ADD, _MAX = COMBINES[Combine.ADD], COMBINES[Combine.MAX]


@triton.constexpr_function
def wide_type(element):
    """The type that arithmetic on this one is done in."""
    return tl.float64 if element == tl.float64 else tl.float32


@triton.jit
def locate(tensors, wanted, FLAGS: tl.constexpr):
    """What the passes take of those rows; their results; and which exist. The rest repeat the last."""
    input, grad, weight, bias, out, count, length, input_stride, grad_stride, groups, channels, lanes = (
        tensors
    )
    index, channel_length = tl.minimum(wanted, count - 1), length
    if BY_CHANNEL & FLAGS:
        weight, bias = weight + index % groups * channels, bias + index % groups * channels
        channel_length = length // channels
    rows = (
        input + index * input_stride,
        grad + index * grad_stride,
        weight,
        bias,
        length,
        lanes,
        channel_length,
    )
    return rows, out + index * length, wanted < count


@triton.jit
def _load(pointers, inside, padding, FLAGS: tl.constexpr):
    # What no pass needs again should leave the L2 cache first.
    POLICY: tl.constexpr = "evict_first" if STREAMED & FLAGS and LAST_PASS & FLAGS else ""
    return widen(
        tl.load(pointers, inside, padding, eviction_policy=POLICY), wide_type(pointers.dtype.element_ty)
    )


@triton.jit
def pivot_of(rows):
    """The number that each row is moved by before its mean is taken. See csrc/common/rows/formulas.h."""
    WIDE: tl.constexpr = wide_type(rows[0].dtype.element_ty)
    first, last = widen(tl.load(rows[0]), WIDE), widen(tl.load(rows[0] + (rows[4] - 1)), WIDE)
    middle = widen(tl.load(rows[0] + rows[4] // 2), WIDE)
    low, high = tl.minimum(first, tl.minimum(middle, last)), tl.maximum(first, tl.maximum(middle, last))
    return tl.where(low > 0, low, 0.0) + tl.where(high < 0, high, 0.0)


@triton.jit
def evaluate(rows, start, lanes, F: tl.constexpr, s, FLAGS: tl.constexpr):
    inputs, grads, weights, biases, length, all_lanes, channel_length = rows
    inside = lanes < tl.minimum(length - start, all_lanes.shape[1]).to(tl.int32)
    x = _load(inputs + start + lanes, inside, float("-inf") if TAKES_MAX & FLAGS else 0.0, FLAGS)
    # A missing weight is 1, and a missing bias -0.0, which change no bit.
    grad, weight = x, tl.full(lanes.shape, 1.0, x.dtype)
    bias = tl.full(lanes.shape, -(2**31), tl.int32).to(tl.float32, bitcast=True).to(x.dtype)
    if BY_CHANNEL & FLAGS:
        channel = (start + lanes).to(tl.uint32) // channel_length.to(tl.uint32)
        weights, biases = weights + channel, biases + channel
    else:
        weights, biases = weights + start + lanes, biases + start + lanes
    if HAS_GRAD & FLAGS:
        grad = _load(grads + start + lanes, inside, 0.0, FLAGS)
    if HAS_WEIGHT & FLAGS:
        weight = _load(weights, inside, 0.0, 0)
    if HAS_BIAS & FLAGS:
        bias = _load(biases, inside, 0.0, 0)
    return F(x, grad, weight, bias, start + lanes, s), inside


@triton.jit
def _neighbours(rows, start, lanes, F: tl.constexpr, s, COUNT: tl.constexpr, FLAGS: tl.constexpr):
    """The tree over COUNT elements from each lane."""
    if COUNT == 1:
        values, inside = evaluate(rows, start, lanes, F, s, FLAGS)
        # The padding of a formula with a maximum is -inf, whose `exp` adds nothing.
        return values if TAKES_MAX & FLAGS else tl.where(inside, values, 0.0)
    else:
        first = _neighbours(rows, start, lanes, F, s, COUNT // 2, FLAGS)
        return first + _neighbours(rows, start, lanes + COUNT // 2, F, s, COUNT // 2, FLAGS)


@triton.jit
def sum_tile(rows, start, F: tl.constexpr, s, FLAGS: tl.constexpr):
    # With no vectors, neighbours would lie in different threads, and each would take shuffles.
    COUNT: tl.constexpr = _NEIGHBOURS if MISALIGNED & FLAGS else 1
    lanes = tl.arange(0, rows[5].shape[1] // COUNT)[None, :] * COUNT
    return reduce_tile(_neighbours(rows, start, lanes, F, s, COUNT, FLAGS), lanes, _ADD, True, False)[0][
        :, None
    ]


@triton.jit
def row_sum(rows, F: tl.constexpr, s, FLAGS: tl.constexpr):
    WIDTH: tl.constexpr = rows[5].shape[1]
    total, start = tl.zeros(rows[0].shape, wide_type(rows[0].dtype.element_ty)), tl.cast(0, tl.int64)
    if STREAMED & FLAGS:
        while start < rows[4]:
            total += sum_tile(rows, tl.multiple_of(start, WIDTH), F, s, FLAGS)
            start += WIDTH
    else:
        total += sum_tile(rows, start, F, s, FLAGS)
    if MISALIGNED & FLAGS:
        # This changes no value, but hides the total's layout. Triton 3.9 would give that to the next pass's
        # tile, so that every thread held a whole row, and the kernel would take minutes to compile.
        total = tl.gather(total, tl.zeros(total.shape, tl.int32), 1)
    return total


@triton.jit
def _last_tile(rows, FLAGS: tl.constexpr):
    """Passes with no order run backwards. A sum next to one then starts or ends where the cache is warm."""
    WIDTH: tl.constexpr = rows[5].shape[1]
    return (rows[4] - 1) // WIDTH * WIDTH if STREAMED & FLAGS else tl.cast(0, tl.int64)


@triton.jit
def row_max(rows, F: tl.constexpr, s, FLAGS: tl.constexpr):
    WIDTH: tl.constexpr = rows[5].shape[1]
    start = _last_tile(rows, FLAGS)
    greatest = evaluate(rows, start, rows[5], F, s, FLAGS)[0]
    if STREAMED & FLAGS:
        while start > 0:
            start -= WIDTH
            greatest = _MAX(greatest, evaluate(rows, tl.multiple_of(start, WIDTH), rows[5], F, s, FLAGS)[0])
    return reduce_tile(greatest, rows[5], _MAX, False, False)[0][:, None]


@triton.jit
def write_tile(rows, start, outs, present, F: tl.constexpr, s, FLAGS: tl.constexpr):
    POLICY: tl.constexpr = "evict_first" if STREAMED & FLAGS else ""
    values, inside = evaluate(rows, start, rows[5], F, s, LAST_PASS | FLAGS)
    values = narrow(values, outs.dtype.element_ty)
    tl.store(outs + start + rows[5], values, inside & present, eviction_policy=POLICY)


@triton.jit
def write(rows, outs, present, F: tl.constexpr, s, FLAGS: tl.constexpr):
    WIDTH: tl.constexpr = rows[5].shape[1]
    start = _last_tile(rows, FLAGS)
    if STREAMED & FLAGS:
        while start >= 0:
            write_tile(rows, tl.multiple_of(start, WIDTH), outs, present, F, s, FLAGS)
            start -= WIDTH
    else:
        write_tile(rows, start, outs, present, F, s, FLAGS)
