"""The Triton kernel for any matrix product. A program takes a tile through the whole shared dim."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.reducers import multiply, narrow, widen

from ..problem import RUN, Ragged

_RUN, _RAGGED_ROWS, _RAGGED_DEPTH = map(tl.constexpr, (RUN, int(Ragged.ROWS), int(Ragged.DEPTH)))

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
def place_of(tile, down, across, BAND: tl.constexpr):
    """Tiles are counted down bands of a few, so that those which run together share operands in the cache."""
    top = tile // across // BAND * BAND
    band, in_band = tl.minimum(down - top, BAND), tile - top * across
    return top + in_band % band, in_band // band


@triton.jit
def scaled(values, factor_bits):
    """The factor is a float64, as one of a kernel's integers. None stands for 1."""
    if factor_bits is not None:
        factor = tl.cast(factor_bits, tl.int64).to(tl.float64, bitcast=True).to(values.dtype)
        values = multiply(values, tl.zeros_like(values) + factor)
    return values


@triton.jit
def with_bias(total, bias, rows, columns, row_stride, column_stride, BIAS: tl.constexpr, beta_bits=None):
    """BIAS has the dims along which the bias varies, and is 0 if there is none."""
    if ALONG_ROWS & BIAS:
        bias += rows * row_stride
    if ALONG_COLUMNS & BIAS:
        bias += columns * column_stride
    if BIAS:
        total += scaled(widen(tl.load(bias), total.dtype), beta_bits)
    return total


@triton.jit
def offsets_kernel(ends, groups, length, WIDTH: tl.constexpr):
    """Apart from the product, since ptxas serializes wgmma in a kernel that can assert."""
    group = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    present = group < groups
    start, end = tl.load(ends + group - 1, present & (group > 0), 0), tl.load(ends + group, present, 0)
    tl.device_assert((start <= end) & (end <= length), "grouped_mm: offsets decrease, or leave the matrix")


@triton.jit
def _group(ends, group, length):
    """Its start and size, which stay within the dim whatever the offsets hold."""
    start, end = tl.load(ends + group - 1, group > 0, 0).to(tl.int64), tl.load(ends + group).to(tl.int64)
    start = tl.minimum(tl.maximum(start, 0), length)
    return start, tl.maximum(tl.minimum(end, length) - start, 0)


@triton.jit
def _group_of_tile(ends, groups, slot, HEIGHT: tl.constexpr):
    """Group g's tiles take the slots from `start // HEIGHT + g` on, so no two groups share one."""
    low, high = tl.zeros_like(slot), tl.zeros_like(slot) + groups
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(ends + middle - 1) // HEIGHT + middle <= slot
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low


@triton.jit
def product_kernel(
    left,
    right,
    bias,
    out,
    ends,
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
    alpha_bits,
    beta_bits,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    OUT: tl.constexpr,
    BIAS: tl.constexpr,
    MANY_RUNS: tl.constexpr,
    RAGGED: tl.constexpr,
    SCALED: tl.constexpr,
    ONE_RUN: tl.constexpr,
):
    """With ONE_RUN, a program takes only one run of the shared dim, and `out` is (matrix, run, row, column).

    It takes no PDL: programs that start early crowd onto the first free multiprocessors.
    """
    down, across = tl.cast(tl.cdiv(rows, HEIGHT), tl.int32), tl.cast(tl.cdiv(columns, WIDTH), tl.int32)
    if RAGGED == _RAGGED_ROWS:
        down += tl.cast(inner, tl.int32)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    row, column = place_of(tile, down, across, BAND)
    row, column = tl.cast(row, tl.int64) * HEIGHT, tl.cast(column, tl.int64) * WIDTH
    if ONE_RUN:
        runs = tl.cast(tl.cdiv(depth, _RUN), tl.int32)
        first = tl.cast(matrix % runs, tl.int64) * _RUN
        out += _whole(tl.cast(matrix, tl.int64) * rows * columns, OUT)
        matrix, depth = matrix // runs, depth - first
    major = tl.cast(matrix // tl.cast(inner, tl.int32), tl.int64)
    minor = matrix - major * inner
    if RAGGED == _RAGGED_ROWS:
        minor = _group_of_tile(ends, inner, row // HEIGHT, HEIGHT)
        first, size = _group(ends, minor, rows)
        row, rows = first + row - (first // HEIGHT + minor) * HEIGHT, first + size
        if (row < first) | (row >= rows):
            return
    elif RAGGED == _RAGGED_DEPTH:
        first, depth = _group(ends, minor, depth)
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
    if RAGGED == _RAGGED_DEPTH or ONE_RUN:
        a, b = a + first * a_stride, b + first * b_stride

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

    bias += major * bias_outer + minor * bias_inner
    own_rows, own_columns = tl.minimum(row + i, rows - 1), tl.minimum(column + j, columns - 1)
    if SCALED:
        total = with_bias(
            scaled(total, alpha_bits), bias, own_rows, own_columns, bias_row, bias_column, BIAS, beta_bits
        )
    else:
        total = with_bias(total, bias, own_rows, own_columns, bias_row, bias_column, BIAS)
    c = out + _whole(major * out_outer + minor * out_inner, OUT)
    inside = _below(i, height, OUT, ALONG_ROWS) & _below(j, width, OUT, ALONG_COLUMNS)
    tl.store(
        c + _offsets(row + i, column + j, out_row, out_column, OUT),
        narrow(total, out.dtype.element_ty),
        inside,
    )
