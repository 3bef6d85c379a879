"""The norms in Triton, and the sums down the rows for their parameters' gradients."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import whole
from torch_reduce_ops._backends.triton.elementary import divide, square_root
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import _add

from . import elements
from .passes import STREAMED, evaluate, locate, pivot_of, row_sum, write

MAX_GROUP_ROWS = tl.constexpr(16)  # Each level of its tree takes registers.


@triton.jit
def statistics(rows, n, eps, CENTRES: tl.constexpr, FLAGS: tl.constexpr):
    """The pivot, the mean of the row once it is moved by that, and the factor `r`."""
    pivot = tl.zeros_like(n)
    shift = pivot
    if CENTRES:
        pivot = pivot_of(rows)
        shift = divide(row_sum(rows, elements.moved, (pivot,), FLAGS), n)
    variance = divide(row_sum(rows, elements.square, (pivot, shift), FLAGS), n)
    return pivot, shift, divide(tl.full(n.shape, 1.0, n.dtype), square_root(variance + eps))


@triton.jit
def write_gradient(rows, outs, present, n, known, CENTRES: tl.constexpr, FLAGS: tl.constexpr):
    """`known` is the rows' `statistics`."""
    along, offset = divide(row_sum(rows, elements.along, known, FLAGS), n), tl.zeros_like(n)
    if CENTRES:
        offset = divide(row_sum(rows, elements.scaled_grad, known, FLAGS), n)
    write(rows, outs, present, elements.norm_gradient, (known[0], known[1], known[2], offset, along), FLAGS)


@triton.jit
def _subtree(tensors, first, group, n, eps, SIZE: tl.constexpr, CENTRES: tl.constexpr, FLAGS: tl.constexpr):
    """Runs up to SIZE rows from each of `first`, and sums their terms for the weight and the bias."""
    if SIZE == 1:
        rows, outs, present = locate(tensors, first, FLAGS)
        known = statistics(rows, n, eps, CENTRES, FLAGS)
        of_weight = tl.where(present, evaluate(rows, 0, rows[5], elements.weight_term, known, FLAGS)[0], 0.0)
        of_bias = tl.where(present, evaluate(rows, 0, rows[5], elements.the_grad, known, FLAGS)[0], 0.0)
        write_gradient(rows, outs, present, n, known, CENTRES, FLAGS)
    else:
        of_weight = tl.zeros((first.shape[0], tensors[-1].shape[1]), n.dtype)
        of_bias, step = of_weight, tl.cast(0, tl.int64)
        while step < tl.minimum(group, SIZE):
            half = _subtree(tensors, first + step, group, n, eps, SIZE // 2, CENTRES, FLAGS)
            of_weight, of_bias, step = of_weight + half[0], of_bias + half[1], step + SIZE // 2
    return of_weight, of_bias


@triton.jit
def backward_in_groups(tensors, groups, group, subtrees, n, eps, CENTRES: tl.constexpr, FLAGS: tl.constexpr):
    """Each row of the tile stands for a group. A streamed row is a group by itself."""
    rows, outs, present = locate(tensors, groups * group, FLAGS)
    length, lanes = rows[4], rows[5]
    subtrees += groups * (2 * length if CENTRES else length)
    if STREAMED & FLAGS:
        known = statistics(rows, n, eps, CENTRES, FLAGS)
        write_gradient(rows, outs, present, n, known, CENTRES, FLAGS)
        write(rows, subtrees, present, elements.weight_term, known, FLAGS)
        if CENTRES:
            write(rows, subtrees + length, present, elements.the_grad, known, FLAGS)
    else:
        of_weight, of_bias = _subtree(tensors, groups * group, group, n, eps, MAX_GROUP_ROWS, CENTRES, FLAGS)
        tl.store(subtrees + lanes, of_weight, present & (lanes < length))
        if CENTRES:
            tl.store(subtrees + length + lanes, of_bias, present & (lanes < length))


@triton.jit
def channel_kernel(
    input,
    grad,
    row_statistics,
    by_sample,
    count,
    length,
    input_stride,
    grad_stride,
    groups,
    channels,
    FLAGS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
):
    """Sums a group norm's terms for its weight and bias over each of `count` channels of `length` elements.

    `row_kernel` has stored the three `statistics` of each row. The sums are (sample, parameter, channel).
    """
    wanted = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    index, length = tl.minimum(wanted, count - 1), whole(length, VECTOR)
    row, start = index // channels, index % channels * length
    inputs = input + row * whole(input_stride, VECTOR) + start
    grads = grad + row * whole(grad_stride, VECTOR) + start
    rows = inputs, grads, input, input, length, tl.arange(0, WIDTH)[None, :], length
    begin_launch(0, PDL)
    stored = row_statistics + 3 * row
    known = tl.load(stored), tl.load(stored + 1), tl.load(stored + 2)
    sums = by_sample + index + row // groups * groups * channels
    tl.store(sums, row_sum(rows, elements.weight_term, known, FLAGS), wanted < count)
    tl.store(sums + groups * channels, row_sum(rows, elements.the_grad, known, FLAGS), wanted < count)


@triton.jit
def fold_kernel(values, totals, chunks, width, WIDTH: tl.constexpr, LOADS: tl.constexpr, PDL: tl.constexpr):
    """Adds `chunks` rows from top to bottom, with LOADS of them in flight."""
    column = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    total, chunk = tl.zeros((WIDTH,), values.dtype.element_ty), tl.cast(0, tl.int64)
    begin_launch(0, PDL)
    while chunk < chunks:
        for i in tl.static_range(LOADS):
            present = column < tl.where(chunk + i < chunks, width, 0)
            total = _add(total, tl.load(values + (chunk + i) * width + column, present, 0.0))
        chunk += LOADS
    tl.store(totals + column, total, column < width)
