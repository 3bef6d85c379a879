"""The norms' part of `row_kernel` (kernel.py), and two more kernels for the gradients of their parameters.

Those gradients are sums down the rows, in the fixed order of docs/order.md: each chunk of 8192 rows is added
as a binary tree, and a fold then adds the chunks' totals in turn. `row_kernel` sums each group, which is an
aligned power of two of rows and so a subtree. ../subtrees.py plans the rest.

Throughout, `n` is the rows' length as a float, and CENTRES says whether the norm subtracts the mean, and so
may have a bias. A row's pivot is subtracted before its mean is taken, so that a large mean costs no
precision. A row is streamed if it is longer than a tile, and is then read again for each pass.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.elementary import divide, square_root
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import add

from . import elements
from .passes import STREAMED, TileRows, evaluate, locate, pivot_of, sum_rows, write_rows

MAX_GROUP_ROWS = tl.constexpr(16)  # Each level of a group's tree takes registers.


@triton.jit
def row_statistics(rows, n, eps, CENTRES: tl.constexpr, FLAGS: tl.constexpr):
    """Returns each row's pivot, its mean once that is subtracted, and `1 / sqrt(variance + eps)`."""
    pivot = tl.zeros_like(n)
    shifted_mean = pivot
    if CENTRES:
        pivot = pivot_of(rows)
        shifted_mean = divide(sum_rows(rows, elements.shifted, (pivot,), FLAGS), n)
    variance = divide(sum_rows(rows, elements.centred_square, (pivot, shifted_mean), FLAGS), n)
    return pivot, shifted_mean, divide(tl.full(n.shape, 1.0, n.dtype), square_root(variance + eps))


@triton.jit
def write_input_grad(rows, out, in_range, n, statistics, CENTRES: tl.constexpr, FLAGS: tl.constexpr):
    """Writes the gradient of a norm's input to `out`, given the rows' `row_statistics`."""
    pivot, shifted_mean, inverse_std = statistics
    projection = divide(sum_rows(rows, elements.weighted_grad_times_x_hat, statistics, FLAGS), n)
    grad_mean = tl.zeros_like(n)
    if CENTRES:
        grad_mean = divide(sum_rows(rows, elements.weighted_grad, (), FLAGS), n)
    f_args = pivot, shifted_mean, inverse_std, grad_mean, projection
    write_rows(rows, out, in_range, elements.norm_gradient, f_args, FLAGS)


@triton.jit
def _subtree(
    tensors, row, group_rows, n, eps, SIZE: tl.constexpr, CENTRES: tl.constexpr, FLAGS: tl.constexpr
):
    """Runs the backward pass on up to SIZE rows from each `row` on, and returns both parameters' sums.

    SIZE and `group_rows` are powers of two. It recurses on the two halves, so that the sums form a tree.
    """
    if SIZE == 1:
        rows, out, in_range = locate(tensors, row, FLAGS)
        statistics = row_statistics(rows, n, eps, CENTRES, FLAGS)
        weight_terms = evaluate(rows, 0, rows.columns, elements.grad_times_x_hat, statistics, FLAGS)[0]
        weight_sum = tl.where(in_range, weight_terms, 0.0)
        bias_sum = tl.where(in_range, evaluate(rows, 0, rows.columns, elements.grad, (), FLAGS)[0], 0.0)
        write_input_grad(rows, out, in_range, n, statistics, CENTRES, FLAGS)
    else:
        weight_sum = tl.zeros((row.shape[0], tensors.columns.shape[1]), n.dtype)
        bias_sum, done = weight_sum, tl.cast(0, tl.int64)
        while done < tl.minimum(group_rows, SIZE):  # Once for each half that the group has.
            weight_half, bias_half = _subtree(
                tensors, row + done, group_rows, n, eps, SIZE // 2, CENTRES, FLAGS
            )
            weight_sum, bias_sum, done = weight_sum + weight_half, bias_sum + bias_half, done + SIZE // 2
    return weight_sum, bias_sum


@triton.jit
def backward_in_groups(
    tensors, group, group_rows, subtrees, n, eps, CENTRES: tl.constexpr, FLAGS: tl.constexpr
):
    """Runs the backward pass on these groups, and writes `subtrees` as (group, parameter, column).

    Each row of the tile walks through one group. A streamed row is a group by itself.
    """
    rows, out, in_range = locate(tensors, group * group_rows, FLAGS)
    length, columns = rows.length, rows.columns
    subtrees += group * (2 * length if CENTRES else length)
    if STREAMED & FLAGS:
        statistics = row_statistics(rows, n, eps, CENTRES, FLAGS)
        write_input_grad(rows, out, in_range, n, statistics, CENTRES, FLAGS)
        write_rows(rows, subtrees, in_range, elements.grad_times_x_hat, statistics, FLAGS)
        if CENTRES:
            write_rows(rows, subtrees + length, in_range, elements.grad, (), FLAGS)
    else:
        first_row = group * group_rows
        weight_sum, bias_sum = _subtree(
            tensors, first_row, group_rows, n, eps, MAX_GROUP_ROWS, CENTRES, FLAGS
        )
        tl.store(subtrees + columns, weight_sum, in_range & (columns < length))
        if CENTRES:
            tl.store(subtrees + length + columns, bias_sum, in_range & (columns < length))


@triton.jit
def channel_kernel(
    input,
    grad,
    all_statistics,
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
    """Sums the gradients of a group norm's weight and bias over the positions of each channel of each sample.

    There are `count` such channels of `length` positions, and a program takes HEIGHT of them. `row_kernel`
    has stored the three `row_statistics` of each row. The sums are written as (sample, parameter, channel).
    """
    channel = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    index, length = tl.minimum(channel, count - 1), aligned(length, VECTOR)
    row, start = index // channels, index % channels * length
    inputs = input + row * aligned(input_stride, VECTOR) + start
    grads = grad + row * aligned(grad_stride, VECTOR) + start
    # Each channel is taken as a row. `input` stands in for the weight and the bias, which are not read.
    rows = TileRows(inputs, grads, input, input, length, tl.arange(0, WIDTH)[None, :], length)
    begin_launch(0, PDL)  # With programmatic dependent launch, this waits for the previous kernel.
    stored = all_statistics + 3 * row
    statistics = tl.load(stored), tl.load(stored + 1), tl.load(stored + 2)
    # `index` is `sample * C + c`, where C is `groups * channels`. Adding `sample * C` again gives the place
    # of the weight's sum in (sample, 2, C), and the bias's sum lies C further on.
    sums = by_sample + index + row // groups * groups * channels
    tl.store(sums, sum_rows(rows, elements.grad_times_x_hat, statistics, FLAGS), channel < count)
    tl.store(sums + groups * channels, sum_rows(rows, elements.grad, (), FLAGS), channel < count)


@triton.jit
def fold_kernel(partials, sums, chunks, width, LANES: tl.constexpr, LOADS: tl.constexpr, PDL: tl.constexpr):
    """Adds (chunks, width) `partials` from top to bottom. A thread takes a column, with LOADS in flight."""
    column = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    total, chunk = tl.zeros((LANES,), partials.dtype.element_ty), tl.cast(0, tl.int64)
    begin_launch(0, PDL)  # With programmatic dependent launch, this waits for the previous kernel.
    while chunk < chunks:
        for i in tl.static_range(LOADS):
            in_range = column < tl.where(chunk + i < chunks, width, 0)
            total = add(total, tl.load(partials + (chunk + i) * width + column, in_range, 0.0))
        chunk += LOADS
    tl.store(sums + column, total, column < width)
