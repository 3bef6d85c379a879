"""The one Triton kernel of the matrix products. A program takes a tile through the whole shared dim."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.reducers import narrow, widen

from ..problem import RUN

_RUN = tl.constexpr(RUN)

# A layout is one of these dims, whose stride is 1, plus the elements that one load along it may take.
ALONG_ROWS, ALONG_COLUMNS, VECTOR_BITS = map(tl.constexpr, (16, 32, 15))


@triton.jit
def _whole(number, LAYOUT: tl.constexpr):
    """Rounding changes no value here. It tells the compiler how wide a load may be."""
    return number // (VECTOR_BITS & LAYOUT) * (VECTOR_BITS & LAYOUT)


@triton.jit
def _offsets(rows, columns, row_stride, column_stride, LAYOUT: tl.constexpr):
    if not ALONG_ROWS & LAYOUT:
        rows = rows * _whole(row_stride, LAYOUT)
    if not ALONG_COLUMNS & LAYOUT:
        columns = columns * _whole(column_stride, LAYOUT)
    return rows + columns


@triton.jit
def _below(places, size, LAYOUT: tl.constexpr, DIM: tl.constexpr):
    if DIM & LAYOUT:
        size = _whole(size, LAYOUT)
    return places < size


@triton.jit
def _inside_run(places, depth, PADS_FRONT: tl.constexpr, LAYOUT: tl.constexpr, DIM: tl.constexpr):
    if PADS_FRONT:
        return places >= 0
    else:
        return _below(places, depth, LAYOUT, DIM)


@triton.jit
def _run_total(left, right, depth, zeros, DEPTH: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr):
    """Each operand is its pointers and mask for the run's first step, and its stride along the run."""
    a, a_inside, a_stride = left
    b, b_inside, b_stride = right
    # Zeros before a chain of multiply-adds change nothing, where zeros after it would lose a -0.
    # Tensor cores take sixteen at a time from the start, so theirs come last.
    PADS_FRONT: tl.constexpr = a.dtype.element_ty.primitive_bitwidth > 16
    steps = tl.maximum(tl.cdiv(depth, DEPTH), 1)  # If the loop might not run, ptxas serializes wgmma.
    first = depth - steps * DEPTH if PADS_FRONT else 0
    a_first = _whole(first, LEFT) if ALONG_COLUMNS & LEFT and PADS_FRONT else first
    b_first = _whole(first, RIGHT) if ALONG_ROWS & RIGHT and PADS_FRONT else first
    across, down = a_first + tl.arange(0, DEPTH)[None, :], b_first + tl.arange(0, DEPTH)[:, None]
    a, b = a + across * a_stride, b + down * b_stride
    total = zeros
    for step in range(steps):
        a_now = a_inside & _inside_run(across + step * DEPTH, depth, PADS_FRONT, LEFT, ALONG_COLUMNS)
        b_now = b_inside & _inside_run(down + step * DEPTH, depth, PADS_FRONT, RIGHT, ALONG_ROWS)
        total = dot(tl.load(a, a_now, 0.0), tl.load(b, b_now, 0.0), total)
        a, b = a + DEPTH * a_stride, b + DEPTH * b_stride
    # How many zeros came last depends on the tile, so the sign of a zero may not.
    return total if PADS_FRONT else total + 0.0


@triton.jit
def product_kernel(
    left,
    right,
    bias,
    out,
    inner,
    rows,
    columns,
    depth,
    left_outer,
    left_inner,
    left_row,
    left_column,
    right_outer,
    right_inner,
    right_row,
    right_column,
    bias_outer,
    bias_inner,
    bias_row,
    bias_column,
    out_outer,
    out_inner,
    out_row,
    out_column,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    OUT: tl.constexpr,
    BIAS: tl.constexpr,
    MANY_RUNS: tl.constexpr,
):
    """BIAS has the dims along which the bias varies, and is 0 if there is none."""
    # Programs go down bands of a few tiles, so that those which run together share operands in the cache.
    down, across = tl.cast(tl.cdiv(rows, HEIGHT), tl.int32), tl.cast(tl.cdiv(columns, WIDTH), tl.int32)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top = tile // across // BAND * BAND
    band, in_band = tl.minimum(down - top, BAND), tile - top * across
    row, column = tl.cast(top + in_band % band, tl.int64) * HEIGHT, tl.cast(in_band // band, tl.int64) * WIDTH
    major = tl.cast(matrix // tl.cast(inner, tl.int32), tl.int64)
    minor = matrix - major * inner
    height, width = (
        tl.minimum(rows - row, HEIGHT).to(tl.int32),
        tl.minimum(columns - column, WIDTH).to(tl.int32),
    )
    i, j = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]

    a = left + _whole(major * left_outer + minor * left_inner, LEFT)
    a += _offsets(row + i, 0, left_row, left_column, LEFT)
    b = right + _whole(major * right_outer + minor * right_inner, RIGHT)
    b += _offsets(0, column + j, right_row, right_column, RIGHT)
    a_inside, b_inside = _below(i, height, LEFT, ALONG_ROWS), _below(j, width, RIGHT, ALONG_COLUMNS)
    a_stride = 1 if ALONG_COLUMNS & LEFT else _whole(tl.cast(left_column, tl.int64), LEFT)
    b_stride = 1 if ALONG_ROWS & RIGHT else _whole(tl.cast(right_row, tl.int64), RIGHT)

    zeros = tl.zeros((HEIGHT, WIDTH), tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32)
    length = tl.cast(tl.minimum(depth, _RUN), tl.int32)
    total = _run_total((a, a_inside, a_stride), (b, b_inside, b_stride), length, zeros, DEPTH, LEFT, RIGHT)
    if MANY_RUNS:
        for start in range(_RUN, depth, _RUN):
            a, b = a + _RUN * a_stride, b + _RUN * b_stride
            length = tl.cast(tl.minimum(depth - start, _RUN), tl.int32)
            total += _run_total(
                (a, a_inside, a_stride), (b, b_inside, b_stride), length, zeros, DEPTH, LEFT, RIGHT
            )

    if BIAS:
        place = bias + major * bias_outer + minor * bias_inner
        if ALONG_ROWS & BIAS:
            place += tl.minimum(row + i, rows - 1) * bias_row
        if ALONG_COLUMNS & BIAS:
            place += tl.minimum(column + j, columns - 1) * bias_column
        total += widen(tl.load(place), total.dtype)
    c = out + _whole(major * out_outer + minor * out_inner, OUT)
    inside = _below(i, height, OUT, ALONG_ROWS) & _below(j, width, OUT, ALONG_COLUMNS)
    tl.store(
        c + _offsets(row + i, column + j, out_row, out_column, OUT),
        narrow(total, out.dtype.element_ty),
        inside,
    )
