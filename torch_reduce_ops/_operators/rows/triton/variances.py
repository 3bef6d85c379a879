"""`var` and `std` in Triton: their part of `row_kernel` (kernel.py), and two kernels for a few long rows.

They follow `_variance` in ../formulas.py. A row's pivot is subtracted before its mean is taken, so that a
large mean costs no precision. A float32 row whose squares are out of range is multiplied by a power of two,
its scale, and summed again. Throughout, `n` is the rows' length as a float.

A chunk is 8192 elements of a row, which are added as one binary tree (docs/order.md). A partial is a chunk's
total, and a fold is the kernel that adds a row's partials from left to right.
"""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.elementary import divide, square_root
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import add, multiply, narrow
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import SMALL_PIVOT, TINY_SQUARES, VARIANCE_SCALE
from . import elements
from .passes import TileRows, pivot_of, sum_rows, sum_tile, wide_type, write_rows, write_tile

_CHUNK = tl.constexpr(CHUNK)
_TINY_SQUARES, _SMALL_PIVOT, _SCALE = map(tl.constexpr, (TINY_SQUARES, SMALL_PIVOT, VARIANCE_SCALE))

MEANS, SQUARES, RESULTS = map(tl.constexpr, range(3))
"""The stages of `chunk_kernel`."""

SCALES = tl.constexpr(3)
"""The scales are 1, VARIANCE_SCALE and its reciprocal. They have the indices 0, 1 and 2."""


@triton.jit
def _choose_scale_index(squares, pivot):
    """Returns the index of the scale that brings each row's sum of squares into range."""
    is_tiny = (squares < _TINY_SQUARES) & (tl.abs(pivot) < _SMALL_PIVOT)
    scale_index = tl.where(is_tiny, 1, tl.where(squares < float("inf"), 0, 2))
    return scale_index if squares.dtype == tl.float32 else tl.zeros_like(scale_index)


@triton.jit
def _scale(scale_index, like):
    """Returns the scale with this index (see SCALES), in the shape and dtype of `like`."""
    one = tl.zeros_like(like) + 1.0
    return tl.where(scale_index == 0, one, tl.where(scale_index == 1, _SCALE, 1 / _SCALE)).to(like.dtype)


@triton.jit
def _result(squares, divisor, scale, FORMULA: tl.constexpr):
    """Returns the `var` or the `std`, from the sum of squares of the scaled row."""
    var = divide(squares, divisor)
    return divide(divide(var, scale) if FORMULA == "VAR" else square_root(var), scale)


@triton.jit
def _slope_of_std(squares, divisor, row_grad):
    """Returns the factor that turns the centred row into the gradient of `std`."""
    var = divide(squares, divisor)
    return tl.where(var == 0, 0.0, divide(row_grad, divisor * square_root(var)))


@triton.jit
def variance(
    rows,
    out,
    in_range,
    per_row,
    n,
    divisor,
    FORMULA: tl.constexpr,
    BACKWARD: tl.constexpr,
    FLAGS: tl.constexpr,
):
    """Computes `var` or `std` of whole rows, or its gradient.

    The forward pass writes each row's result to `per_row`. The backward pass reads each result's gradient
    from `per_row`, and writes the input's gradient to `out`.
    """
    pivot = pivot_of(rows)
    shifted_mean = divide(sum_rows(rows, elements.shifted, (pivot,), FLAGS), n)
    if BACKWARD and FORMULA == "VAR":
        slope = divide(2.0 * tl.load(per_row), divisor)
        write_rows(rows, out, in_range, elements.centred_times, (pivot, shifted_mean, slope), FLAGS)
    else:
        squares = sum_rows(rows, elements.centred_square, (pivot, shifted_mean), FLAGS)
        scale_index = _choose_scale_index(squares, pivot)
        scale = _scale(scale_index, n)
        if tl.max(scale_index) > 0:  # If one row needs a scale, all the program's rows start again.
            pivot = multiply(pivot, scale)
            shifted_mean = divide(sum_rows(rows, elements.scaled_shifted, (scale, pivot), FLAGS), n)
            squares = sum_rows(rows, elements.scaled_centred_square, (scale, pivot, shifted_mean), FLAGS)
        if BACKWARD:
            f_args = scale, pivot, shifted_mean, _slope_of_std(squares, divisor, tl.load(per_row))
            write_rows(rows, out, in_range, elements.scaled_centred_times, f_args, FLAGS)
        else:
            result = _result(squares, divisor, scale, FORMULA)
            tl.store(per_row, narrow(result, per_row.dtype.element_ty), in_range)


@triton.jit
def chunk_kernel(
    input,
    row_grad,
    out,
    partials,
    sums,
    sums_of_squares,
    count,
    length,
    input_stride,
    divisor_bits,
    STAGE: tl.constexpr,
    FORMULA: tl.constexpr,
    BACKWARD: tl.constexpr,
    FLAGS: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
):
    """For a few long rows. A program takes one chunk of one row, in one of three stages.

    The first two stages write `partials`, as (chunk, row, scale), and a fold adds those into `sums` and then
    `sums_of_squares`. They sum with every scale, since only the last stage knows which one is needed.
    """
    WIDE: tl.constexpr = wide_type(input.dtype.element_ty)
    task, length = tl.program_id(0).to(tl.int64), aligned(length, VECTOR)
    row, start = task % count + tl.zeros((1, 1), tl.int64), tl.multiple_of(task // count * _CHUNK, _CHUNK)
    inputs = input + row * aligned(input_stride, VECTOR)
    # The input also stands in for the gradient, the weight and the bias, which are not read.
    rows = TileRows(inputs, inputs, input, input, length, tl.arange(0, _CHUNK)[None, :], length)
    n = tl.zeros((1, 1), WIDE) + length.to(WIDE)
    begin_launch(0, PDL)  # With programmatic dependent launch, this waits for the previous kernel.
    pivot = pivot_of(rows)
    if STAGE != RESULTS:
        for index in tl.static_range(SCALES):
            scale = _scale(index, n)
            if STAGE == MEANS:
                total = sum_tile(rows, start, elements.scaled_shifted, (scale, multiply(pivot, scale)), FLAGS)
            else:
                shifted_mean = divide(tl.load(sums + row * SCALES + index), n)
                f_args = scale, multiply(pivot, scale), shifted_mean
                total = sum_tile(rows, start, elements.scaled_centred_square, f_args, FLAGS)
            # `task` is `chunk * count + row`. Adding the (1, 1) tensor `row` back only gives it that shape.
            tl.store(partials + (task - task % count + row) * SCALES + index, total)
    else:
        divisor = tl.zeros_like(n) + tl.cast(divisor_bits, tl.int64).to(tl.float64, bitcast=True).to(WIDE)
        if BACKWARD and FORMULA == "VAR":
            scale_index, slope = tl.zeros_like(row), divide(2.0 * tl.load(row_grad + row), divisor)
        else:
            scale_index = _choose_scale_index(tl.load(sums_of_squares + row * SCALES), pivot)
            squares = tl.load(sums_of_squares + row * SCALES + scale_index)
            if BACKWARD:
                slope = _slope_of_std(squares, divisor, tl.load(row_grad + row))
        scale = _scale(scale_index, n)
        if BACKWARD:
            f_args = (
                scale,
                multiply(pivot, scale),
                divide(tl.load(sums + row * SCALES + scale_index), n),
                slope,
            )
            write_tile(
                rows, start, out + row * length, row < count, elements.scaled_centred_times, f_args, FLAGS
            )
        else:
            tl.store(out + row, narrow(_result(squares, divisor, scale, FORMULA), out.dtype.element_ty))


@triton.jit
def fold_chunks_kernel(
    partials, sums, chunks, width, LANES: tl.constexpr, LOADS: tl.constexpr, PDL: tl.constexpr
):
    """Adds (chunks, width) `partials` from top to bottom. A program is one warp, and takes one column.

    The additions are serial. So its lanes load many chunks at a time, and then all add the same ones in turn.
    """
    column, lanes = tl.program_id(0), tl.arange(0, LANES)
    total = tl.zeros((LANES,), partials.dtype.element_ty)
    begin_launch(0, PDL)  # With programmatic dependent launch, this waits for the previous kernel.
    for first in range(0, chunks, LOADS * LANES):
        loaded = ()
        for load in tl.static_range(LOADS):
            chunk = first + load * LANES + lanes
            loaded += (tl.load(partials + chunk * width + column, chunk < chunks, 0.0),)
        for load in tl.static_range(LOADS):
            for lane in tl.static_range(LANES):
                total = add(total, tl.gather(loaded[load], tl.full((LANES,), lane, tl.int32), 0))
    tl.store(sums + column + lanes, total, lanes == 0)
