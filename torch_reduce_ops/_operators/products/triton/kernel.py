"""The Triton kernel for any matrix product, which general.py plans.

Each program computes one tile of one matrix of the result. It walks the shared dim in ascending order, and
keeps the tile's totals in registers, so no result depends on the size of the tile. The shared dim is cut into
*runs* of RUN elements. Each run is accumulated from zero, and the runs' totals are added from left to right.

What the planner knows of an operand's layout is compiled in, as a *layout code*. The code has ALONG_ROWS if
the stride from row to row is 1, or ALONG_COLUMNS if the stride from column to column is. Its VECTOR_BITS hold
the number of elements that one load along that dim may take, which is a *vector*. So an aligned row-major
float16 matrix has the code `ALONG_COLUMNS | 8`, and a matrix with arbitrary strides has the code 1.

In a grouped (RAGGED) product, `offsets` cuts the rows or the shared dim into groups, with one product each.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.reducers import multiply, narrow, widen

from ..problem import RUN_LENGTH, Ragged

RUN = tl.constexpr(RUN_LENGTH)
_RAGGED_ROWS, _RAGGED_DEPTH = tl.constexpr(int(Ragged.ROWS)), tl.constexpr(int(Ragged.DEPTH))
ALONG_ROWS, ALONG_COLUMNS, VECTOR_BITS = tl.constexpr(16), tl.constexpr(32), tl.constexpr(15)
_OFFSETS_AT_A_TIME = tl.constexpr(256)


@triton.jit
def _aligned(number, LAYOUT: tl.constexpr):
    """Returns `number`, which must be a multiple of the vector length, in a form that tells Triton so."""
    return number // (VECTOR_BITS & LAYOUT) * (VECTOR_BITS & LAYOUT)


@triton.jit
def _element_offsets(rows, columns, row_stride, column_stride, LAYOUT: tl.constexpr):
    """Returns `rows * row_stride + columns * column_stride`, with no multiplication by a stride of 1."""
    if not ALONG_ROWS & LAYOUT:
        rows = rows * _aligned(row_stride, LAYOUT)
    if not ALONG_COLUMNS & LAYOUT:
        columns = columns * _aligned(column_stride, LAYOUT)
    return rows + columns


@triton.jit
def _below(indices, size, LAYOUT: tl.constexpr, DIM: tl.constexpr):
    """Returns `indices < size` along DIM, in a form that shows the compiler that no vector is cut in two."""
    if DIM & LAYOUT:
        size = _aligned(size, LAYOUT)
    return indices < size


@triton.jit
def _in_run(indices, length, PADS_FRONT: tl.constexpr, LAYOUT: tl.constexpr, DIM: tl.constexpr):
    """Returns which indices of the shared dim lie in the run, and not in its padding."""
    if PADS_FRONT:
        return indices >= 0
    else:
        return _below(indices, length, LAYOUT, DIM)


@triton.jit
def _run_total(
    left_tile,
    right_tile,
    length,
    zeros,
    DEPTH: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    TF32: tl.constexpr,
):
    """Returns a tile's totals over one run of `length` elements. LEFT and RIGHT are layout codes.

    `left_tile` and `right_tile` each hold three things: the pointers to the run's first elements, a mask of
    the pointers that lie inside the matrix, and the stride along the run.
    """
    left, in_rows, left_stride = left_tile
    right, in_columns, right_stride = right_tile
    # The run is padded with zeros to whole steps. float32 and float64 are padded in front, since adding zeros
    # afterwards would turn a total of -0.0 into +0.0. With a length of 5 and a DEPTH of 4, their steps take
    # the indices -3..0 and 1..4. 16-bit floats and TF32 are padded at the end, since tensor cores add a
    # group of products at a time, counted from the start.
    PADS_FRONT: tl.constexpr = left.dtype.element_ty.primitive_bitwidth > 16 and not TF32
    # There is always a step. If the loop might not run, ptxas would serialize its tensor core instructions.
    steps = tl.maximum(tl.cdiv(length, DEPTH), 1)
    first = length - steps * DEPTH if PADS_FRONT else 0
    left_first = _aligned(first, LEFT) if ALONG_COLUMNS & LEFT and PADS_FRONT else first
    right_first = _aligned(first, RIGHT) if ALONG_ROWS & RIGHT and PADS_FRONT else first
    left_k, right_k = left_first + tl.arange(0, DEPTH)[None, :], right_first + tl.arange(0, DEPTH)[:, None]
    left, right = left + left_k * left_stride, right + right_k * right_stride
    total = zeros
    for step in range(steps):
        left_mask = in_rows & _in_run(left_k + step * DEPTH, length, PADS_FRONT, LEFT, ALONG_COLUMNS)
        right_mask = in_columns & _in_run(right_k + step * DEPTH, length, PADS_FRONT, RIGHT, ALONG_ROWS)
        total = dot(tl.load(left, left_mask, 0.0), tl.load(right, right_mask, 0.0), total, TF32)
        left, right = left + DEPTH * left_stride, right + DEPTH * right_stride
    # The padding at the end depends on the tile. Adding 0.0 keeps it from showing in the sign of a zero.
    return total if PADS_FRONT else total + 0.0


@triton.jit
def tile_position(tile, tiles_down, tiles_across, BAND: tl.constexpr):
    """Returns the row and the column of a tile, in the grid of tiles.

    A *band* is BAND rows of that grid. Tiles are numbered column by column within each band, so that tiles
    which run at the same time share operands in the cache. With a BAND of 2, a 3x3 grid is numbered:

        0 2 4
        1 3 5
        6 7 8
    """
    band_top = tile // tiles_across // BAND * BAND
    band_height, tile_in_band = tl.minimum(tiles_down - band_top, BAND), tile - band_top * tiles_across
    return band_top + tile_in_band % band_height, tile_in_band // band_height


@triton.jit
def scaled(values, factor_bits):
    """Returns the values times a factor, given as the bit pattern of a float64. None stands for 1."""
    if factor_bits is not None:
        factor = tl.cast(factor_bits, tl.int64).to(tl.float64, bitcast=True).to(values.dtype)
        values = multiply(values, tl.zeros_like(values) + factor)
    return values


@triton.jit
def with_bias(total, bias, rows, columns, strides, BIAS_DIMS: tl.constexpr, beta_bits=None):
    """Returns `total + bias * beta`. `rows` and `columns` must all lie inside the matrix."""
    row_stride, column_stride = strides
    if ALONG_ROWS & BIAS_DIMS:
        bias += rows * row_stride
    if ALONG_COLUMNS & BIAS_DIMS:
        bias += columns * column_stride
    if BIAS_DIMS:
        total += scaled(widen(tl.load(bias), total.dtype), beta_bits)
    return total


@triton.jit
def offsets_kernel(offsets, groups, length, WIDTH: tl.constexpr):
    """Asserts that a grouped product's offsets are valid, with one thread per group.

    It is a separate launch, since ptxas serializes the tensor core instructions of a kernel that can assert.
    """
    group = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    present = group < groups
    start, end = tl.load(offsets + group - 1, present & (group > 0), 0), tl.load(offsets + group, present, 0)
    tl.device_assert((start <= end) & (end <= length), "grouped_mm: offsets decrease, or leave the matrix")


@triton.jit
def _group_range(offsets, group, groups, length):
    """Returns a group's start and size, which stay within `length` whatever the offsets hold.

    What lies past the last offset counts as one more group, which has the number `groups`.
    """
    start = tl.load(offsets + group - 1, group > 0, 0).to(tl.int64)
    end = tl.where(group < groups, tl.load(offsets + group, group < groups, 0), length)
    start = tl.minimum(tl.maximum(start, 0), length)
    return start, tl.maximum(tl.minimum(end, length) - start, 0)


@triton.jit
def _group_of_slot(offsets, groups, slot, HEIGHT: tl.constexpr):
    """Returns the group that a slot belongs to. A slot is a row of the grid of tiles.

    Group g's tiles take the slots from `start // HEIGHT + g` on. So no two groups share a slot, and the host
    can size the grid without reading the offsets. With a HEIGHT of 4 and offsets of [6, 16], group 0 has the
    slots 0 and 1, and group 1 has the slots from 6 // 4 + 1 = 2 on, of which it needs three for its ten rows.
    """
    earlier_groups = tl.zeros_like(slot)
    for first in range(0, groups, _OFFSETS_AT_A_TIME):
        group = first + tl.arange(0, _OFFSETS_AT_A_TIME)
        next_first_slot = tl.load(offsets + group, group < groups, 0) // HEIGHT + group + 1
        earlier_groups += tl.sum(((group < groups) & (next_first_slot <= slot)).to(tl.int32))
    return earlier_groups


@triton.jit
def product_kernel(
    left,
    right,
    bias,
    out,
    offsets,  # Where each group ends, if the product is RAGGED.
    # The sizes and strides are those of a Product (problem.py).
    inner,
    rows,
    columns,
    depth,
    left_outer_stride,
    left_inner_stride,
    left_row_stride,
    left_column_stride,
    right_outer_stride,
    right_inner_stride,
    right_row_stride,
    right_column_stride,
    bias_outer_stride,
    bias_inner_stride,
    bias_row_stride,
    bias_column_stride,
    out_outer_stride,
    out_inner_stride,
    out_row_stride,
    out_column_stride,
    alpha_bits,  # The bit patterns of the float64 values alpha and beta.
    beta_bits,
    HEIGHT: tl.constexpr,  # A tile is HEIGHT by WIDTH, and walks the shared dim in steps of DEPTH.
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,  # See `tile_position`.
    LEFT: tl.constexpr,  # LEFT, RIGHT and OUT are the layout codes of those tensors.
    RIGHT: tl.constexpr,
    OUT: tl.constexpr,
    BIAS_DIMS: tl.constexpr,  # The dims along which the bias varies, or 0 if there is no bias.
    MANY_RUNS: tl.constexpr,  # Whether a program may have to take more than one run.
    RAGGED: tl.constexpr,  # A value of `Ragged`: the dim that the offsets cut, or 0 if there are no groups.
    TF32: tl.constexpr,  # 0, or how `dot` rounds the operands to TF32.
    SCALED: tl.constexpr,  # Whether alpha or beta differs from 1.
    WRITES_TOTALS: tl.constexpr,  # If so, a program takes one run, and `out` is (matrix, run, row, column).
):
    """Computes one tile of `(left @ right) * alpha + bias * beta`.

    It does not use programmatic dependent launch, since programs that start before the previous kernel ends
    crowd onto the first free multiprocessors.
    """
    # Find this program's matrix, the corner of its tile, and where its part of the shared dim starts.
    tiles_down = tl.cast(tl.cdiv(rows, HEIGHT), tl.int32)
    tiles_across = tl.cast(tl.cdiv(columns, WIDTH), tl.int32)
    if RAGGED == _RAGGED_ROWS:  # Each group may end in a partial tile, so each gets one more row of tiles.
        tiles_down += tl.cast(inner, tl.int32)
    matrix = tl.program_id(0) // (tiles_down * tiles_across)
    row, column = tile_position(
        tl.program_id(0) % (tiles_down * tiles_across), tiles_down, tiles_across, BAND
    )
    row, column = tl.cast(row, tl.int64) * HEIGHT, tl.cast(column, tl.int64) * WIDTH
    if WRITES_TOTALS:  # So far `matrix` counts the pairs (matrix, run).
        runs = tl.cast(tl.cdiv(depth, RUN), tl.int32)
        first_k = tl.cast(matrix % runs, tl.int64) * RUN
        out += _aligned(tl.cast(matrix, tl.int64) * rows * columns, OUT)
        matrix, depth = matrix // runs, depth - first_k
    outer_index = tl.cast(matrix // tl.cast(inner, tl.int32), tl.int64)
    inner_index = matrix - outer_index * inner
    if RAGGED == _RAGGED_ROWS:
        inner_index = _group_of_slot(offsets, inner, row // HEIGHT, HEIGHT)
        first_row, group_rows = _group_range(offsets, inner_index, inner, rows)
        # Turn the slot into the tile's first row, and make the matrix end where the group does.
        row, rows = first_row + row - (first_row // HEIGHT + inner_index) * HEIGHT, first_row + group_rows
        if (row < first_row) | (row >= rows):  # The group does not need this slot.
            return
        depth = tl.where(inner_index < inner, depth, 0)  # The rows past the last offset get zeros.
    elif RAGGED == _RAGGED_DEPTH:
        first_k, depth = _group_range(offsets, inner_index, inner, depth)
    height = tl.minimum(rows - row, HEIGHT).to(tl.int32)
    width = tl.minimum(columns - column, WIDTH).to(tl.int32)
    i, j = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]

    # Point at the tile's rows of the left operand, and at its columns of the right one.
    left += _aligned(outer_index * left_outer_stride + inner_index * left_inner_stride, LEFT)
    left += _element_offsets(row + i, 0, left_row_stride, left_column_stride, LEFT)
    right += _aligned(outer_index * right_outer_stride + inner_index * right_inner_stride, RIGHT)
    right += _element_offsets(0, column + j, right_row_stride, right_column_stride, RIGHT)
    in_rows, in_columns = _below(i, height, LEFT, ALONG_ROWS), _below(j, width, RIGHT, ALONG_COLUMNS)
    left_stride = 1 if ALONG_COLUMNS & LEFT else _aligned(tl.cast(left_column_stride, tl.int64), LEFT)
    right_stride = 1 if ALONG_ROWS & RIGHT else _aligned(tl.cast(right_row_stride, tl.int64), RIGHT)
    if RAGGED == _RAGGED_DEPTH or WRITES_TOTALS:
        left, right = left + first_k * left_stride, right + first_k * right_stride

    # Accumulate each run from zero, and add the runs from left to right.
    zeros = tl.zeros((HEIGHT, WIDTH), tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32)
    length = tl.cast(tl.minimum(depth, RUN), tl.int32)
    left_tile, right_tile = (left, in_rows, left_stride), (right, in_columns, right_stride)
    total = _run_total(left_tile, right_tile, length, zeros, DEPTH, LEFT, RIGHT, TF32)
    if MANY_RUNS:
        for start in range(RUN, depth, RUN):
            left, right = left + RUN * left_stride, right + RUN * right_stride
            length = tl.cast(tl.minimum(depth - start, RUN), tl.int32)
            left_tile, right_tile = (left, in_rows, left_stride), (right, in_columns, right_stride)
            total += _run_total(left_tile, right_tile, length, zeros, DEPTH, LEFT, RIGHT, TF32)

    # Scale, add the bias, round and store. Positions outside the matrix read the bias at its edge.
    bias += outer_index * bias_outer_stride + inner_index * bias_inner_stride
    bias_rows, bias_columns = tl.minimum(row + i, rows - 1), tl.minimum(column + j, columns - 1)
    bias_strides = bias_row_stride, bias_column_stride
    if SCALED:
        total = scaled(total, alpha_bits)
        total = with_bias(total, bias, bias_rows, bias_columns, bias_strides, BIAS_DIMS, beta_bits)
    else:
        total = with_bias(total, bias, bias_rows, bias_columns, bias_strides, BIAS_DIMS)
    out += _aligned(outer_index * out_outer_stride + inner_index * out_inner_stride, OUT)
    in_matrix = _below(i, height, OUT, ALONG_ROWS) & _below(j, width, OUT, ALONG_COLUMNS)
    out += _element_offsets(row + i, column + j, out_row_stride, out_column_stride, OUT)
    tl.store(out, narrow(total, out.dtype.element_ty), in_matrix)
