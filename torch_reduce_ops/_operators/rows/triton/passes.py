"""The passes that a formula makes over a Triton program's rows: a maximum, a sum, or a write.

A pass applies a function `F` of elements.py to every element. `f_args` is the tuple of F's other
arguments, which have one number for each row. The compiler drops the loads that F does not use.

A program takes a tile of (rows, columns) at a time. Where that holds whole rows, the compiler loads them only
once for all the passes. Longer rows are streamed: each pass reads them again, a chunk at a time.

Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary tree, and the
chunks' totals are added from left to right. A subtree is an aligned power of two of a chunk's elements, or
their sum.
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.reducers import INTERPRETED, add, maximum, narrow, widen
from torch_reduce_ops._backends.triton.trees import reduce_tile

from .elements import Element

# The bits of the constant FLAGS. STREAMED says that a row is longer than a tile, and each HAS_ bit says that
# the kernel is given that tensor.
STREAMED, HAS_GRAD, HAS_WEIGHT, HAS_BIAS, HAS_PARAMETER_GRADS = (tl.constexpr(1 << bit) for bit in range(5))
TAKES_MAX = tl.constexpr(1 << 5)  # The formula starts with a maximum, so rows are padded with -inf.
MISALIGNED = tl.constexpr(1 << 6)  # Rows are not whole, aligned vectors.
LAST_PASS = tl.constexpr(1 << 7)  # No later pass reads the row. A kernel sets this one itself.
BY_CHANNEL = tl.constexpr(1 << 8)  # The weight and the bias are a group norm's.

# How many neighbours of a misaligned row one thread adds. The interpreter would be slow with more.
_NEIGHBOURS = tl.constexpr(2 if INTERPRETED else 8)


class Tensors(NamedTuple):
    """The arguments of `row_kernel` from which `locate` finds any row."""

    input: Any
    grad: Any
    weight: Any
    bias: Any
    out: Any
    row_count: Any
    length: Any
    input_stride: Any
    grad_stride: Any
    groups: Any
    channels: Any
    columns: Any


class TileRows(NamedTuple):
    """The rows that a pass reads. The first four fields point to each row's first element."""

    input: Any
    grad: Any
    weight: Any
    bias: Any
    length: Any
    columns: Any  # The numbers of a tile's columns, in shape (1, width).
    channel_length: Any  # With BY_CHANNEL, how many elements share a weight.


@triton.constexpr_function
def wide_type(element_type):
    """Returns the type in which arithmetic on this one is done."""
    return tl.float64 if element_type == tl.float64 else tl.float32


@triton.jit
def locate(tensors, row, FLAGS: tl.constexpr):
    """Returns the TileRows for the indices in `row`, pointers to their results, and which are in range.

    An index that is out of range is replaced by that of the last row, so that loads need no mask for it.
    """
    index = tl.minimum(row, tensors.row_count - 1)
    weight, bias, channel_length = tensors.weight, tensors.bias, tensors.length
    if BY_CHANNEL & FLAGS:
        first_channel = index % tensors.groups * tensors.channels
        weight, bias = weight + first_channel, bias + first_channel
        channel_length = tensors.length // tensors.channels
    input, grad = tensors.input + index * tensors.input_stride, tensors.grad + index * tensors.grad_stride
    rows = TileRows(input, grad, weight, bias, tensors.length, tensors.columns, channel_length)
    return rows, tensors.out + index * tensors.length, row < tensors.row_count


@triton.jit
def _load(pointers, mask, padding, FLAGS: tl.constexpr):
    # What no pass needs again should leave the L2 cache first.
    POLICY: tl.constexpr = "evict_first" if STREAMED & FLAGS and LAST_PASS & FLAGS else ""
    values = tl.load(pointers, mask, padding, eviction_policy=POLICY)
    return widen(values, wide_type(pointers.dtype.element_ty))


@triton.jit
def pivot_of(rows):
    """Returns the number to subtract from each row first, so that a large mean costs no precision."""
    WIDE: tl.constexpr = wide_type(rows.input.dtype.element_ty)
    first, last = widen(tl.load(rows.input), WIDE), widen(tl.load(rows.input + (rows.length - 1)), WIDE)
    middle = widen(tl.load(rows.input + rows.length // 2), WIDE)
    low, high = tl.minimum(first, tl.minimum(middle, last)), tl.maximum(first, tl.maximum(middle, last))
    # Written as a sum, the pivot is never -0.0, even if a compiler turns a `where` into a minimum.
    return tl.where(low > 0, low, 0.0) + tl.where(high < 0, high, 0.0)


@triton.jit
def evaluate(rows, start, columns, F: tl.constexpr, f_args, FLAGS: tl.constexpr):
    """Returns F at these columns of the tile that begins at `start`, and which of them are in the row."""
    in_row = columns < tl.minimum(rows.length - start, rows.columns.shape[1]).to(tl.int32)
    x = _load(rows.input + start + columns, in_row, float("-inf") if TAKES_MAX & FLAGS else 0.0, FLAGS)
    # A missing weight is 1, and a missing bias -0.0, which change no bit.
    grad, weight = x, tl.full(columns.shape, 1.0, x.dtype)
    bias = tl.full(columns.shape, -(2**31), tl.int32).to(tl.float32, bitcast=True).to(x.dtype)
    if BY_CHANNEL & FLAGS:
        channel = (start + columns).to(tl.uint32) // rows.channel_length.to(tl.uint32)
        weights, biases = rows.weight + channel, rows.bias + channel
    else:
        weights, biases = rows.weight + start + columns, rows.bias + start + columns
    if HAS_GRAD & FLAGS:
        grad = _load(rows.grad + start + columns, in_row, 0.0, FLAGS)
    # Many rows share the parameters, so they are loaded with no flags, and are not evicted early.
    if HAS_WEIGHT & FLAGS:
        weight = _load(weights, in_row, 0.0, 0)
    if HAS_BIAS & FLAGS:
        bias = _load(biases, in_row, 0.0, 0)
    return F(Element(x, grad, weight, bias, start + columns), *f_args), in_row


@triton.jit
def _sum_neighbours(rows, start, columns, F: tl.constexpr, f_args, COUNT: tl.constexpr, FLAGS: tl.constexpr):
    """Returns the sum of F over COUNT elements from each of `columns`, as a tree. COUNT is a power of two."""
    if COUNT == 1:
        values, in_row = evaluate(rows, start, columns, F, f_args, FLAGS)
        # The padding of a formula with a maximum is -inf, whose `exp` adds nothing.
        return values if TAKES_MAX & FLAGS else tl.where(in_row, values, 0.0)
    else:
        first_half = _sum_neighbours(rows, start, columns, F, f_args, COUNT // 2, FLAGS)
        return first_half + _sum_neighbours(rows, start, columns + COUNT // 2, F, f_args, COUNT // 2, FLAGS)


@triton.jit
def sum_tile(rows, start, F: tl.constexpr, f_args, FLAGS: tl.constexpr):
    """Returns each row's sum of F over one tile, as a tree."""
    # With no vectors, neighbours would lie in different threads, and each level would take shuffles.
    COUNT: tl.constexpr = _NEIGHBOURS if MISALIGNED & FLAGS else 1
    columns = tl.arange(0, rows.columns.shape[1] // COUNT)[None, :] * COUNT
    subtrees = _sum_neighbours(rows, start, columns, F, f_args, COUNT, FLAGS)
    # The two flags are ORDERED, which asks for the fixed order, and INDEXED, which would also find an index.
    return reduce_tile(subtrees, columns, add, True, False)[0][:, None]


@triton.jit
def sum_rows(rows, F: tl.constexpr, f_args, FLAGS: tl.constexpr):
    """Returns each row's sum of F, in the fixed order."""
    WIDTH: tl.constexpr = rows.columns.shape[1]
    total, start = tl.zeros(rows.input.shape, wide_type(rows.input.dtype.element_ty)), tl.cast(0, tl.int64)
    if STREAMED & FLAGS:
        while start < rows.length:
            total += sum_tile(rows, tl.multiple_of(start, WIDTH), F, f_args, FLAGS)
            start += WIDTH
    else:
        total += sum_tile(rows, start, F, f_args, FLAGS)
    if MISALIGNED & FLAGS:
        # This changes no value, but hides the total's layout. Triton 3.9 would give that to the next pass's
        # tile, so that every thread held a whole row, and the kernel would take minutes to compile.
        total = tl.gather(total, tl.zeros(total.shape, tl.int32), 1)
    return total


@triton.jit
def _last_tile_start(rows, FLAGS: tl.constexpr):
    """Returns the first column of the rows' last tile.

    A maximum or a write may go in any order, so it runs backwards from here. A sum runs forwards, so each
    pass then starts on the data that the pass before it has just left in the cache.
    """
    WIDTH: tl.constexpr = rows.columns.shape[1]
    return (rows.length - 1) // WIDTH * WIDTH if STREAMED & FLAGS else tl.cast(0, tl.int64)


@triton.jit
def max_rows(rows, F: tl.constexpr, f_args, FLAGS: tl.constexpr):
    """Returns each row's greatest F, or NaN if it has one."""
    WIDTH: tl.constexpr = rows.columns.shape[1]
    start = _last_tile_start(rows, FLAGS)
    maxima = evaluate(rows, start, rows.columns, F, f_args, FLAGS)[0]
    if STREAMED & FLAGS:
        while start > 0:
            start -= WIDTH
            maxima = maximum(
                maxima, evaluate(rows, tl.multiple_of(start, WIDTH), rows.columns, F, f_args, FLAGS)[0]
            )
    # The two flags are ORDERED and INDEXED. A maximum needs neither the fixed order nor an index.
    return reduce_tile(maxima, rows.columns, maximum, False, False)[0][:, None]


@triton.jit
def write_tile(rows, start, out, in_range, F: tl.constexpr, f_args, FLAGS: tl.constexpr):
    """Writes F for one tile. `out` points to each row's first result."""
    POLICY: tl.constexpr = "evict_first" if STREAMED & FLAGS else ""
    values, in_row = evaluate(rows, start, rows.columns, F, f_args, LAST_PASS | FLAGS)
    values = narrow(values, out.dtype.element_ty)
    tl.store(out + start + rows.columns, values, in_row & in_range, eviction_policy=POLICY)


@triton.jit
def write_rows(rows, out, in_range, F: tl.constexpr, f_args, FLAGS: tl.constexpr):
    """Writes F for every element of those rows that are `in_range`."""
    WIDTH: tl.constexpr = rows.columns.shape[1]
    start = _last_tile_start(rows, FLAGS)
    if STREAMED & FLAGS:
        while start >= 0:
            write_tile(rows, tl.multiple_of(start, WIDTH), out, in_range, F, f_args, FLAGS)
            start -= WIDTH
    else:
        write_tile(rows, start, out, in_range, F, f_args, FLAGS)
