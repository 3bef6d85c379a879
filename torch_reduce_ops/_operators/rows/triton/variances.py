"""`var` and `std` in Triton. They follow `variance` in csrc/common/rows/formulas.h."""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import whole
from torch_reduce_ops._backends.triton.elementary import divide, square_root
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import _add, multiply, narrow
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import SMALL_PIVOT, TINY_SQUARES, VARIANCE_SCALE
from . import elements
from .passes import pivot_of, row_sum, sum_tile, wide_type, write, write_tile

_CHUNK = tl.constexpr(CHUNK)
_TINY_SQUARES, _SMALL_PIVOT, _SCALE = map(tl.constexpr, (TINY_SQUARES, SMALL_PIVOT, VARIANCE_SCALE))

MEANS, SQUARES, RESULTS = map(tl.constexpr, range(3))
"""The stages of `chunk_kernel`."""

SCALES = tl.constexpr(3)
"""A row may be taken as it is, multiplied by VARIANCE_SCALE, or divided by it. They are numbered so."""


@triton.jit
def _choose_scale(squares, pivot):
    """The number of the scale that brings a row's squares into range."""
    is_tiny = (squares < _TINY_SQUARES) & (tl.abs(pivot) < _SMALL_PIVOT)
    chosen = tl.where(is_tiny, 1, tl.where(squares < float("inf"), 0, 2))
    return chosen if squares.dtype == tl.float32 else tl.zeros_like(chosen)


@triton.jit
def _scale(number, like):
    one = tl.zeros_like(like) + 1.0
    return tl.where(number == 0, one, tl.where(number == 1, _SCALE, 1 / _SCALE)).to(like.dtype)


@triton.jit
def _result(squares, divisor, scale, FORMULA: tl.constexpr):
    var = divide(squares, divisor)
    return divide(divide(var, scale) if FORMULA == "VAR" else square_root(var), scale)


@triton.jit
def _slope_of_std(squares, divisor, grad):
    var = divide(squares, divisor)
    return tl.where(var == 0, 0.0, divide(grad, divisor * square_root(var)))


@triton.jit
def variance(
    rows,
    outs,
    present,
    per_row,
    n,
    divisor,
    FORMULA: tl.constexpr,
    BACKWARD: tl.constexpr,
    FLAGS: tl.constexpr,
):
    """Over whole rows. `per_row` points to their results, or backward to their results' gradients."""
    pivot = pivot_of(rows)
    offset = divide(row_sum(rows, elements.moved, (pivot,), FLAGS), n)
    if BACKWARD and FORMULA == "VAR":
        slope = divide(2.0 * tl.load(per_row), divisor)
        write(rows, outs, present, elements.centred_times, (pivot, offset, slope), FLAGS)
    else:
        squares = row_sum(rows, elements.square, (pivot, offset), FLAGS)
        chosen = _choose_scale(squares, pivot)
        scale = _scale(chosen, n)
        if tl.max(chosen) > 0:
            pivot = multiply(pivot, scale)
            offset = divide(row_sum(rows, elements.scaled_moved, (pivot, scale), FLAGS), n)
            squares = row_sum(rows, elements.scaled_square, (pivot, offset, scale), FLAGS)
        if BACKWARD:
            slope = _slope_of_std(squares, divisor, tl.load(per_row))
            write(rows, outs, present, elements.scaled_centred_times, (pivot, offset, slope, scale), FLAGS)
        else:
            tl.store(
                per_row, narrow(_result(squares, divisor, scale, FORMULA), per_row.dtype.element_ty), present
            )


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
    """For a few long rows: a program takes one chunk of a row, in one of three stages.

    The first two write `partials`, as (chunk, row, scale), and a fold adds those into `sums` and then
    `sums_of_squares`. They sum with every scale, since only the last stage knows which one is needed.
    """
    WIDE: tl.constexpr = wide_type(input.dtype.element_ty)
    task, length = tl.program_id(0).to(tl.int64), whole(length, VECTOR)
    row, start = task % count + tl.zeros((1, 1), tl.int64), tl.multiple_of(task // count * _CHUNK, _CHUNK)
    inputs = input + row * whole(input_stride, VECTOR)
    rows = inputs, inputs, input, input, length, tl.arange(0, _CHUNK)[None, :], length
    n = tl.zeros((1, 1), WIDE) + length.to(WIDE)
    begin_launch(0, PDL)
    pivot = pivot_of(rows)
    if STAGE != RESULTS:
        for number in tl.static_range(SCALES):
            scale = _scale(number, n)
            if STAGE == MEANS:
                total = sum_tile(rows, start, elements.scaled_moved, (multiply(pivot, scale), scale), FLAGS)
            else:
                offset = divide(tl.load(sums + row * SCALES + number), n)
                total = sum_tile(
                    rows, start, elements.scaled_square, (multiply(pivot, scale), offset, scale), FLAGS
                )
            tl.store(partials + (task - task % count + row) * SCALES + number, total)
    else:
        divisor = tl.zeros_like(n) + tl.cast(divisor_bits, tl.int64).to(tl.float64, bitcast=True).to(WIDE)
        if BACKWARD and FORMULA == "VAR":
            chosen, slope = tl.zeros_like(row), divide(2.0 * tl.load(row_grad + row), divisor)
        else:
            chosen = _choose_scale(tl.load(sums_of_squares + row * SCALES), pivot)
            squares = tl.load(sums_of_squares + row * SCALES + chosen)
            if BACKWARD:
                slope = _slope_of_std(squares, divisor, tl.load(row_grad + row))
        scale = _scale(chosen, n)
        if BACKWARD:
            known = multiply(pivot, scale), divide(tl.load(sums + row * SCALES + chosen), n), slope, scale
            write_tile(
                rows, start, out + row * length, row < count, elements.scaled_centred_times, known, FLAGS
            )
        else:
            tl.store(out + row, narrow(_result(squares, divisor, scale, FORMULA), out.dtype.element_ty))


@triton.jit
def fold_chunks_kernel(
    partials, sums, chunks, width, LANES: tl.constexpr, LOADS: tl.constexpr, PDL: tl.constexpr
):
    """Adds one column of `partials` from top to bottom. The lanes of a warp load many chunks at a time."""
    column, lanes = tl.program_id(0), tl.arange(0, LANES)
    total = tl.zeros((LANES,), partials.dtype.element_ty)
    begin_launch(0, PDL)
    for first in range(0, chunks, LOADS * LANES):
        loaded = ()
        for load in tl.static_range(LOADS):
            chunk = first + load * LANES + lanes
            loaded += (tl.load(partials + chunk * width + column, chunk < chunks, 0.0),)
        for load in tl.static_range(LOADS):
            for lane in tl.static_range(LANES):
                total = _add(total, tl.gather(loaded[load], tl.full((LANES,), lane, tl.int32), 0))
    tl.store(sums + column + lanes, total, lanes == 0)
