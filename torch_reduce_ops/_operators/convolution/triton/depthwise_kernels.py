"""The Triton kernels for depthwise convolutions, which depthwise.py plans.

A channel has too few products for the tensor cores, so each result is a chain of fused multiply-adds. A tile
has the shape (channels, strips). A *strip* is STRIP neighbouring positions along the last dim, which one
thread takes. The loops over a strip and over the last dim's taps are unrolled, so the compiler loads each
input element once for all the positions and taps that read it.

All the channels form one group here. indexing.py explains the arguments, in which the last dim of the
positions counts strips, and that of the taps counts sets of TAPS.
"""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.dot import multiply_add
from torch_reduce_ops._backends.triton.reducers import narrow, widen

from .indexing import (
    ALONG_CHANNELS,
    VECTOR_BITS,
    corner_of,
    divided,
    in_elements,
    is_within,
    offset_of,
    offsets_of_row,
    reads_inside,
    shift_of,
    unravel,
)


@triton.jit
def _channels_of(tensor, channel, channels, strides, LAYOUT: tl.constexpr):
    """Returns a column of pointers to these channels, and a mask of those that may be read."""
    VECTOR: tl.constexpr = VECTOR_BITS & LAYOUT
    if ALONG_CHANNELS & LAYOUT:
        return tensor + channel, channel < channels // VECTOR * VECTOR
    else:
        return tensor + tl.minimum(channel, channels - 1).to(tl.int64) * strides.channel, True


@triton.jit
def _row_of(places, strides, LAYOUT: tl.constexpr, DIMS: tl.constexpr):
    """Returns the offsets, in elements, of a row of places that end in their samples."""
    if ALONG_CHANNELS & LAYOUT:
        return in_elements(offset_of(places, strides.places, DIMS + 1), VECTOR_BITS & LAYOUT)
    else:
        return offsets_of_row(places, strides, DIMS)


@triton.jit
def _along_line(pointers, steps: tl.constexpr, strides, LAYOUT: tl.constexpr, IS_DENSE: tl.constexpr):
    """Moves pointers by some elements along the last dim. IS_DENSE says that its stride is 1."""
    if IS_DENSE:
        return pointers + steps
    else:
        return pointers + in_elements(strides.places[0], VECTOR_BITS & LAYOUT) * steps


@triton.jit
def _load_wide(pointers, mask):
    values = tl.load(pointers, mask, 0.0)
    return values if values.dtype == tl.float64 else widen(values, tl.float32)


@triton.jit
def _zeros(tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    """Returns COUNT tiles of zeros, in the dtype in which this tensor's products are added."""
    totals = ()
    for _ in tl.static_range(COUNT):
        totals += (
            tl.zeros((HEIGHT, WIDTH), tl.float64 if tensor.dtype.element_ty == tl.float64 else tl.float32),
        )
    return totals


@triton.jit
def _scaled_first(coordinates, FACTOR: tl.constexpr, COUNT: tl.constexpr, member=0):
    """Turns a strip into one of its positions, or a set of taps into one of its taps."""
    scaled = (coordinates[0] * FACTOR + member,)
    for dim in tl.static_range(1, COUNT):
        scaled += (coordinates[dim],)
    return scaled


@triton.jit
def _interleaved(tiles, COUNT: tl.constexpr):
    """Returns one tile that has the first column of each of these, then the second of each, and so on."""
    if COUNT == 1:
        return tiles[0]
    else:
        pairs = ()
        for i in tl.static_range(COUNT // 2):
            pairs += (tl.interleave(tiles[i], tiles[i + COUNT // 2]),)
        return _interleaved(pairs, COUNT // 2)


@triton.jit
def depthwise_kernel(
    input,
    weight,  # Of the shape (1, 1, channels, *taps).
    bias,
    out,
    window,
    input_strides,  # These three count the vectors of their layout codes.
    weight_strides,
    out_strides,
    bias_stride,
    channels,
    strips,  # Of the whole batch.
    line_length,  # The positions along the last dim.
    tap_sets,
    band,
    HEIGHT: tl.constexpr,  # The channels of a tile.
    WIDTH: tl.constexpr,  # Its strips.
    STRIP: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,  # The last dim's stride and dilation.
    DILATION: tl.constexpr,
    INPUT: tl.constexpr,  # The layout codes. A vector along the places always has one element.
    WEIGHT: tl.constexpr,
    OUT: tl.constexpr,
    DENSE_LINES: tl.constexpr,  # Whether the input's last dim is contiguous.
    ONE_SET: tl.constexpr,  # Whether `tap_sets` is 1.
    DIMS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
):
    """Computes one tile of the result. Programs run down a band of tiles' rows, and then along it."""
    tile_columns = tl.cdiv(strips, WIDTH)
    first_row, in_band = (
        tl.program_id(0) // (band * tile_columns) * band,
        tl.program_id(0) % (band * tile_columns),
    )
    band = tl.minimum(band, tl.cdiv(channels, HEIGHT) - first_row)
    tile_row, tile_column = first_row + in_band % band, in_band // band
    channel = tile_row * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    strip = tile_column * WIDTH + tl.arange(0, WIDTH)[None, :]
    position = _scaled_first(unravel(strip, window.positions, DIMS), STRIP, DIMS + 1)
    corner = corner_of(position, window, DIMS)
    input, in_input = _channels_of(input, channel, channels, input_strides, INPUT)
    input += _row_of(corner, input_strides, INPUT, DIMS)
    # Each thread loads the weights that it needs itself, so that they need not pass through shared memory.
    weight, in_weight = _channels_of(weight, channel, channels, weight_strides, WEIGHT)
    weight = tl.broadcast_to(weight, (HEIGHT, WIDTH)) if ALONG_CHANNELS & INPUT else weight

    totals = _zeros(out, HEIGHT, WIDTH, STRIP)
    for tap_set in range(1 if ONE_SET else tap_sets):
        tap = _scaled_first(unravel(tap_set, window.taps, DIMS), TAPS, DIMS)
        shift = shift_of(tap, window, DIMS)
        in_line = reads_inside((strip < strips) & in_input, corner, shift, window, 1, DIMS)
        line = input + in_elements(offset_of(shift, input_strides.places, DIMS), VECTOR_BITS & INPUT)
        weights = weight + in_elements(offset_of(tap, weight_strides.places, DIMS), VECTOR_BITS & WEIGHT)
        for j in tl.static_range(TAPS):
            factor = _load_wide(_along_line(weights, j, weight_strides, WEIGHT, False), in_weight)
            sums = ()
            for i in tl.static_range(STRIP):
                mask = in_line & is_within(
                    corner[0] + shift[0] + (i * STRIDE + j * DILATION), window.sizes[0]
                )
                pointers = _along_line(line, i * STRIDE + j * DILATION, input_strides, INPUT, DENSE_LINES)
                sums += (multiply_add(_load_wide(pointers, mask), factor, totals[i]),)
            totals = sums

    if HAS_BIAS:
        addend = _load_wide(bias + tl.minimum(channel, channels - 1) * bias_stride, True)
    results = ()
    for i in tl.static_range(STRIP):
        results += (narrow(totals[i] + addend if HAS_BIAS else totals[i], out.dtype.element_ty),)
    out, in_out = _channels_of(out, channel, channels, out_strides, OUT)
    if ALONG_CHANNELS & OUT:
        out += _row_of(position, out_strides, OUT, DIMS)
        for i in tl.static_range(STRIP):
            mask = in_out & (strip < strips) & (position[0] + i < line_length)
            tl.store(_along_line(out, i, out_strides, OUT, False), results[i], mask)
    else:  # Neighbouring threads must store neighbouring positions, so the strips are laid end to end.
        place = tl.arange(0, WIDTH * STRIP)[None, :]
        strip = tile_column * WIDTH + place // STRIP
        position = _scaled_first(unravel(strip, window.positions, DIMS), STRIP, DIMS + 1, place % STRIP)
        mask = (channel < channels) & ((strip < strips) & (position[0] < line_length))
        tl.store(out + _row_of(position, out_strides, OUT, DIMS), _interleaved(results, STRIP), mask)


@triton.jit
def depthwise_gradient_kernel(
    input,
    grad,
    totals,  # Dense, of the shape (runs, taps, channels).
    window,
    input_strides,
    grad_strides,
    channels,
    strips,
    line_length,
    tap_sets,  # A Divisor.
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,  # A column of the tile takes one set of taps over one run.
    STRIP: tl.constexpr,
    RUN_STRIPS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    LAYOUT: tl.constexpr,  # The layout code of the input and of the gradient, whose channels are contiguous.
    DIMS: tl.constexpr,
):
    """Computes some runs' totals of the weight's gradient. It walks over each run a strip at a time."""
    VECTOR: tl.constexpr = VECTOR_BITS & LAYOUT
    tiles_down = tl.cdiv(channels, HEIGHT)
    channel = tl.program_id(0) % tiles_down * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) // tiles_down * WIDTH + tl.arange(0, WIDTH)[None, :]
    run, tap_set = divided(column, tap_sets)
    shift = shift_of(_scaled_first(unravel(tap_set, window.taps, DIMS), TAPS, DIMS), window, DIMS)
    input, in_channels = _channels_of(input, channel, channels, input_strides, LAYOUT)
    input += in_elements(offset_of(shift, input_strides.places, DIMS), VECTOR)

    sums = _zeros(grad, HEIGHT, WIDTH, TAPS)
    for step in range(tl.minimum(strips, RUN_STRIPS)):
        strip = run * RUN_STRIPS + step
        position = _scaled_first(unravel(strip, window.positions, DIMS), STRIP, DIMS + 1)
        corner = corner_of(position, window, DIMS)
        in_line = reads_inside(in_channels & (strip < strips), corner, shift, window, 1, DIMS)
        line = input + in_elements(offset_of(corner, input_strides.places, DIMS + 1), VECTOR)
        grads = grad + channel + in_elements(offset_of(position, grad_strides.places, DIMS + 1), VECTOR)
        for i in tl.static_range(STRIP):
            exists = (strip < strips) & (position[0] + i < line_length)
            factor = _load_wide(_along_line(grads, i, grad_strides, LAYOUT, False), in_channels & exists)
            longer = ()
            for j in tl.static_range(TAPS):
                mask = in_line & is_within(
                    corner[0] + shift[0] + (i * STRIDE + j * DILATION), window.sizes[0]
                )
                element = _load_wide(
                    _along_line(line, i * STRIDE + j * DILATION, input_strides, LAYOUT, False), mask
                )
                # A position past the line's end adds nothing, even if the element is not finite.
                longer += (tl.where(exists, multiply_add(element, factor, sums[j]), sums[j]),)
            sums = longer

    totals += aligned(column.to(tl.int64) * TAPS * channels, VECTOR) + channel
    for j in tl.static_range(TAPS):
        tl.store(totals + aligned(channels * j, VECTOR), sums[j], in_channels & (run * RUN_STRIPS < strips))
