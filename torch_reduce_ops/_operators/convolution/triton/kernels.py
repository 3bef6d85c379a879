"""The Triton kernels for convolutions that are not depthwise, which general.py plans.

Both are *implicit* matrix products: they gather each tile of the patches straight from the input.

    result:             (positions, patch) @ (patch, output channels)
    weight's gradient:  (patch, positions) @ (positions, output channels)

As in `products/triton/kernel.py`, a program walks the shared dim in ascending order and keeps its tile's
totals in registers, so no result depends on the size of the tile. The input's channels are contiguous, and
its strides count vectors of VECTOR elements. indexing.py explains the arguments.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.reducers import narrow, widen

from ...products.triton.kernel import RUN
from .indexing import (
    corner_of,
    divided,
    in_elements,
    is_within,
    offset_of,
    reads_inside,
    shift_of,
    tile_of,
    unravel,
)


@triton.jit
def _taps_and_channels(first, indices, channel_vectors, VECTOR: tl.constexpr, ONE_TAP: tl.constexpr):
    """Splits the patch's elements `first + indices` into their taps and their channels.

    `first` is a multiple of VECTOR. With ONE_TAP they all lie in one tap, which is then returned as a scalar.
    """
    if ONE_TAP:
        tap, vector = divided(first // VECTOR, channel_vectors)
        return tap, vector * VECTOR + indices
    else:
        tap, vector = divided(first // VECTOR + indices // VECTOR, channel_vectors)
        return tap, vector * VECTOR + indices % VECTOR


@triton.jit
def _run_total(
    patches,
    weights,
    window,
    channel_vectors,
    start,
    length,
    total,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
    COLUMN_VECTOR: tl.constexpr,
    ONE_TAP: tl.constexpr,
    DIMS: tl.constexpr,
    TF32: tl.constexpr,
):
    """Returns a tile's totals over the elements [start, start + length) of its patches."""
    input, in_rows, corner, input_strides = patches
    weight, in_columns, weight_strides = weights
    # The run is padded with zeros to whole steps, on the same side as in a matrix product. There is always a
    # step, since ptxas would serialize the tensor core instructions of a loop that might not run.
    PADS_FRONT: tl.constexpr = input.dtype.element_ty.primitive_bitwidth > 16 and not TF32
    steps = tl.maximum(tl.cdiv(length, DEPTH), 1)
    first = length - steps * DEPTH if PADS_FRONT else 0
    across, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    for step in range(steps):
        k = first + step * DEPTH
        tap, channel = _taps_and_channels(start + k, across, channel_vectors, VECTOR, ONE_TAP)
        shift = shift_of(unravel(tap, window.taps, DIMS), window, DIMS)
        mask = reads_inside(
            in_rows & _in_run(k, across, length, VECTOR, ONE_TAP), corner, shift, window, 0, DIMS
        )
        left = tl.load(
            input + (in_elements(offset_of(shift, input_strides.places, DIMS), VECTOR) + channel), mask, 0.0
        )

        tap, channel = _taps_and_channels(start + k, down, channel_vectors, VECTOR, ONE_TAP)
        offset = offset_of(unravel(tap, window.taps, DIMS), weight_strides.places, DIMS)
        if COLUMN_VECTOR:
            offset = in_elements(offset + channel * weight_strides.channel, COLUMN_VECTOR)
        else:
            offset = in_elements(offset, VECTOR) + channel
        right = tl.load(weight + offset, in_columns & _in_run(k, down, length, VECTOR, ONE_TAP), 0.0)
        total = dot(left, right, total, TF32)
    # The padding at the end depends on the tile. Adding 0.0 keeps it from showing in the sign of a zero.
    return total if PADS_FRONT else total + 0.0


@triton.jit
def _in_run(first, indices, length, VECTOR: tl.constexpr, ONE_TAP: tl.constexpr):
    """Returns which of the elements `first + indices` lie in the run, in a form that cuts no vector."""
    if ONE_TAP:
        return length > 0
    else:
        return is_within(first // VECTOR + indices // VECTOR, length // VECTOR)


@triton.jit
def _tile_indices(rows, columns, groups, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Returns this program's first row, columns, group and run. Neighbours read the same input."""
    tiles_across, tile = tl.cdiv(columns, WIDTH), tl.program_id(0)
    column = tile % tiles_across * WIDTH + tl.arange(0, WIDTH)
    group, tile = tile // tiles_across % groups, tile // tiles_across // groups
    return tile % tl.cdiv(rows, HEIGHT) * HEIGHT, column, group, tile // tl.cdiv(rows, HEIGHT)


@triton.jit
def convolution_kernel(
    input,
    weight,
    bias,
    out,
    window,
    input_strides,
    # The weight has the dims of an input, with the output channels in place of the samples.
    weight_strides,
    out_strides,
    bias_group_stride,
    bias_channel_stride,
    channel_vectors,  # The length of one tap of a patch, in vectors, as a Divisor.
    groups,
    rows,  # The positions of the whole batch.
    columns,  # The output channels of a group.
    depth,  # The length of a patch.
    HEIGHT: tl.constexpr,  # A tile is HEIGHT by WIDTH, and walks its patches in steps of DEPTH.
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
    # 0 if the weight is contiguous along its input channels. Otherwise it is so along its output channels,
    # and its strides count vectors of this length.
    COLUMN_VECTOR: tl.constexpr,
    OUT: tl.constexpr,  # The result's layout code.
    ONE_TAP: tl.constexpr,  # Whether DEPTH divides the input channels, so that each step lies in one tap.
    DIMS: tl.constexpr,
    MANY_RUNS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    TF32: tl.constexpr,
):
    """Computes one tile of one group's result."""
    first_row, column, group, _ = _tile_indices(rows, columns, groups, HEIGHT, WIDTH)
    row = first_row + tl.arange(0, HEIGHT)
    corner = corner_of(unravel(row[:, None], window.positions, DIMS), window, DIMS)
    input += in_elements(
        group * input_strides.group + offset_of(corner, input_strides.places, DIMS + 1), VECTOR
    )
    if COLUMN_VECTOR:
        weight += in_elements(group * weight_strides.group, COLUMN_VECTOR) + column[None, :]
        in_columns = column[None, :] < tl.cdiv(columns, COLUMN_VECTOR) * COLUMN_VECTOR
    else:
        weight += in_elements(
            group * weight_strides.group + column[None, :] * weight_strides.places[DIMS], VECTOR
        )
        in_columns = column[None, :] < columns
    patches, weights = (
        (input, row[:, None] < rows, corner, input_strides),
        (weight, in_columns, weight_strides),
    )

    zeros = tl.zeros((HEIGHT, WIDTH), tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32)
    total = _run_total(
        patches, weights, window, channel_vectors, 0, tl.minimum(depth, RUN), zeros,
        DEPTH, VECTOR, COLUMN_VECTOR, ONE_TAP, DIMS, TF32,
    )  # fmt: skip
    if MANY_RUNS:
        for start in range(RUN, depth, RUN):
            total += _run_total(
                patches, weights, window, channel_vectors, start, tl.minimum(depth - start, RUN), zeros,
                DEPTH, VECTOR, COLUMN_VECTOR, ONE_TAP, DIMS, TF32,
            )  # fmt: skip

    if HAS_BIAS:
        bias += group * bias_group_stride + tl.minimum(column, columns - 1)[None, :] * bias_channel_stride
        total += widen(tl.load(bias), total.dtype)
    out, in_out = tile_of(
        out, group, (column, columns), (row, rows), window.positions, out_strides, OUT, DIMS
    )
    tl.store(out, tl.trans(narrow(total, out.dtype.element_ty)), in_out)


@triton.jit
def weight_gradient_kernel(
    input,
    grad,  # A matrix with a row for each position, and contiguous channels.
    totals,  # Dense, of the shape (runs, groups, output channels, patch).
    window,
    input_strides,
    grad_strides,  # They count vectors of GRAD_VECTOR elements. The stride of a row is in place of dim 0's.
    channel_vectors,
    groups,
    patch_vectors,  # The length of a patch, in vectors.
    columns,  # The output channels of a group.
    positions,
    run_length,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
    GRAD_VECTOR: tl.constexpr,
    DIMS: tl.constexpr,
    TF32: tl.constexpr,
):
    """Computes one tile of one group's gradient, over one run of the positions."""
    rows = patch_vectors * VECTOR
    first_row, column, group, run = _tile_indices(rows, columns, groups, HEIGHT, WIDTH)
    row = first_row + tl.arange(0, HEIGHT)[:, None]
    tap, channel = _taps_and_channels(0, row, channel_vectors, VECTOR, False)
    shift = shift_of(unravel(tap, window.taps, DIMS), window, DIMS)
    input += (
        in_elements(group * input_strides.group + offset_of(shift, input_strides.places, DIMS), VECTOR)
        + channel
    )
    grad += in_elements(group * grad_strides.group, GRAD_VECTOR) + column[None, :]
    in_columns = column[None, :] < tl.cdiv(columns, GRAD_VECTOR) * GRAD_VECTOR

    total = tl.zeros((HEIGHT, WIDTH), tl.float64 if grad.dtype.element_ty == tl.float64 else tl.float32)
    start = run * run_length
    for step in range(tl.maximum(tl.cdiv(tl.minimum(positions - start, run_length), DEPTH), 1)):
        position = start + step * DEPTH + tl.arange(0, DEPTH)[None, :]
        corner = corner_of(unravel(position, window.positions, DIMS), window, DIMS)
        mask = reads_inside((row < rows) & (position < positions), corner, shift, window, 0, DIMS)
        left = tl.load(
            input + in_elements(offset_of(corner, input_strides.places, DIMS + 1), VECTOR), mask, 0.0
        )
        position = start + step * DEPTH + tl.arange(0, DEPTH)[:, None]
        offset = in_elements(position * grad_strides.places[0], GRAD_VECTOR)
        total = dot(left, tl.load(grad + offset, in_columns & (position < positions), 0.0), total, TF32)

    matrix = (run.to(tl.int64) * groups + group) * columns
    totals += in_elements((matrix + column[None, :]) * patch_vectors, VECTOR) + row
    # The runs are added to +0.0. That also hides the zeros that pad the last step.
    tl.store(totals, narrow(total + 0.0, totals.dtype.element_ty), (row < rows) & (column[None, :] < columns))
