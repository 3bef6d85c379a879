"""How the convolutions' Triton kernels find their elements, and the arguments that tell them.

A kernel counts *places* (the positions of a whole batch, or the taps of a kernel) with one row-major index,
and unravels that into coordinates. All sizes are run-time arguments, so one compiled kernel serves every
layer of a model. A GPU has no integer division, so each size comes with a multiplier that stands in for one.

A *layout code* says what the planner knows of a tensor, and is compiled in. It has the flag ALONG_CHANNELS if
the channels are contiguous. Its VECTOR_BITS hold the number of elements that one access may take, which is a
*vector*. A vector runs along the channels if they are contiguous, and along the places otherwise.
"""

# mypy: disable-error-code="no-untyped-def, assignment"
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.builder import Int32, TensorArgument, pointer
from torch_reduce_ops._core.geometry import VECTOR_BYTES, collapse
from torch_reduce_ops._core.operand import Operand

from ..problem import CHANNELS, FIRST_SPATIAL_DIM, Convolution

ALONG_CHANNELS, VECTOR_BITS = tl.constexpr(16), tl.constexpr(15)
# Indices have 32 bits, and this leaves room for the last tile's overhang.
_LARGEST_COUNT = (1 << 31) - (1 << 16)


def count(number: int) -> Int32:
    """Returns a size or a coordinate as a kernel takes it, or raises if it is too large for that."""
    if abs(number) > _LARGEST_COUNT:
        raise RuntimeError(
            "redux::convolution: on a GPU, the batch's positions, each padded spatial size and the weight's "
            f"elements must each be fewer than 2^31, but one is {number}: split the call"
        )
    return Int32(number)


class Divisor(NamedTuple):
    """`n // value` equals `n * multiplier >> shift` for every n in [0, 2^31)."""

    value: int
    multiplier: int
    shift: int


def divisor(value: int) -> Divisor:
    value = max(value, 1)  # A phase may have no taps.
    shift = 31 + (value - 1).bit_length()
    multiplier = -(-(1 << shift) // value)
    # The multiplier is below 2^32, and is passed as the signed integer with the same bits.
    return Divisor(count(value), Int32(multiplier - (multiplier >> 31 << 32)), Int32(shift))


class Dims(NamedTuple):
    """A value for each spatial dim, the fastest first, perhaps followed by one for the samples."""

    first: Any
    second: Any
    third: Any
    fourth: Any


def dims(values: Iterable[Any]) -> Dims:
    """Takes the values in torch's order, with the fastest dim last. Unused entries repeat the slowest."""
    fastest_first = list(values)[::-1]
    return Dims(*fastest_first, *fastest_first[-1:] * (len(Dims._fields) - len(fastest_first)))


def strides_of(operand: Operand) -> list[int]:
    """Returns an operand's strides, with 0 for each dim that has a single element."""
    return [stride if size > 1 else 0 for size, stride in zip(operand.shape, operand.strides, strict=True)]


class Strides(NamedTuple):
    group: int
    channel: int
    places: Dims  # The spatial dims, and then dim 0.


def in_units_of(vector: int, operand: Operand) -> Strides:
    """Returns the strides of a tensor with the dims of an input, counted in vectors of this many elements.

    They have 32 bits if every offset does, which makes a kernel's inner loop shorter.
    """
    integer = Int32 if operand.span_bytes < _LARGEST_COUNT else int
    sample, group, channel, *spatial = (integer(stride // vector) for stride in strides_of(operand))
    return Strides(group, channel, dims([sample, *spatial]))


def whole_vectors(operand: Operand, length: int, other_strides: Iterable[int]) -> int:
    """Returns the longest vector along a contiguous dim of this length, with every vector aligned."""
    size = operand.dtype.itemsize
    steps = [length * size, operand.misalignment, *(stride * size for stride in other_strides)]
    return next(width for width in (VECTOR_BYTES, 8, 4, 2) if not any(step % width for step in steps)) // size


def channel_vector(operand: Operand) -> int:
    """Returns the longest vector along the channels, or 0 if they are not contiguous."""
    strides = strides_of(operand)
    is_contiguous = strides.pop(CHANNELS) == 1 or operand.shape[CHANNELS] == 1
    return whole_vectors(operand, operand.shape[CHANNELS], strides) if is_contiguous else 0


def layout_code(operand: Operand) -> int:
    """Returns the layout code of a tensor with the dims of an input."""
    strides = strides_of(operand)
    if strides[CHANNELS] == 1:
        return int(ALONG_CHANNELS.value) | channel_vector(operand)
    *lines, (length, stride) = collapse(
        list(zip(operand.shape, strides, strict=True))[FIRST_SPATIAL_DIM:]
    ) or [(1, 0)]
    other_strides = [*strides[:FIRST_SPATIAL_DIM], *(line_stride for _, line_stride in lines)]
    return whole_vectors(operand, length, other_strides) if stride == 1 else 1


def aligned_pointer(operand: Operand, vector: int) -> TensorArgument:
    """`vector` may also be a layout code."""
    return pointer(operand, operand.dtype, (vector & int(VECTOR_BITS.value)) * operand.dtype.itemsize)


def divisors(sizes: Sequence[int]) -> Dims:
    return dims(map(divisor, sizes))


class Window(NamedTuple):
    """Says which input element each tap of each position reads."""

    positions: Dims  # These two hold Divisors.
    taps: Dims
    sizes: Dims  # The input's spatial sizes.
    starts: Dims
    strides: Dims
    dilations: Dims


def window_of(convolution: Convolution) -> Window:
    sizes, positions, taps = (
        convolution.input.shape[FIRST_SPATIAL_DIM:],
        convolution.positions,
        convolution.taps,
    )
    for (start, stride, dilation), position_count, tap_count in zip(
        convolution.axes, positions, taps, strict=True
    ):
        count(start + (position_count - 1) * stride + (tap_count - 1) * dilation)  # The last coordinate.
    numbers = (dims(map(count, values)) for values in (sizes, *zip(*convolution.axes, strict=True)))
    return Window(divisors(positions), divisors(taps), *numbers)


@triton.jit
def divided(number, by):
    """Returns the quotient and the remainder of a number and a Divisor."""
    product = tl.cast(number, tl.uint32).to(tl.uint64) * tl.cast(by.multiplier, tl.uint32).to(tl.uint64)
    quotient = (product >> tl.cast(by.shift, tl.uint64)).to(tl.int32)
    return quotient, number - quotient * by.value


@triton.jit
def unravel(index, sizes, DIMS: tl.constexpr):
    """Returns DIMS coordinates, the fastest first, followed by the sample. `sizes` holds Divisors."""
    coordinates = ()
    for dim in tl.static_range(DIMS):
        index, coordinate = divided(index, sizes[dim])
        coordinates += (coordinate,)
    return coordinates + (index,)  # noqa: RUF005  (Triton cannot unpack into a tuple)


@triton.jit
def offset_of(coordinates, strides, DIMS: tl.constexpr):
    """Returns the sum of the first DIMS coordinates times their strides."""
    offset = coordinates[0] * strides[0]
    for dim in tl.static_range(1, DIMS):
        offset += coordinates[dim] * strides[dim]
    return offset


@triton.jit
def corner_of(position, window, DIMS: tl.constexpr):
    """Returns where the first tap of a position reads the input, followed by the sample."""
    corner = ()
    for dim in tl.static_range(DIMS):
        corner += (window.starts[dim] + position[dim] * window.strides[dim],)
    return corner + (position[DIMS],)  # noqa: RUF005


@triton.jit
def shift_of(tap, window, DIMS: tl.constexpr):
    """Returns how far from the first tap this one reads the input."""
    shift = ()
    for dim in tl.static_range(DIMS):
        shift += (tap[dim] * window.dilations[dim],)
    return shift


@triton.jit
def is_within(coordinate, size):
    """Returns `0 <= coordinate < size`, in one comparison."""
    return tl.cast(coordinate, tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def reads_inside(mask, corner, shift, window, FIRST: tl.constexpr, DIMS: tl.constexpr):
    """Returns `mask`, without the elements that lie outside the input along a dim from FIRST on."""
    for dim in tl.static_range(FIRST, DIMS):
        mask = mask & is_within(corner[dim] + shift[dim], window.sizes[dim])
    return mask


@triton.jit
def in_elements(vectors, VECTOR: tl.constexpr):
    """Converts an offset from vectors to elements, which also tells the compiler that it is aligned."""
    return tl.cast(vectors, tl.int64) * VECTOR


@triton.jit
def offsets_of_row(places, strides, DIMS: tl.constexpr):
    """Returns the offsets of a row of unravelled places, for a tensor that is accessed one element at a time.

    Triton spreads a warp's threads along the dim that it takes to be most contiguous, so the row is marked as
    that. Since no offset is known to be aligned, each element is still accessed through its own pointer.
    """
    # The mark would be lost on the result of a call, so the last addition is made here.
    return tl.max_contiguous(
        offset_of(places, strides.places, DIMS) + places[DIMS] * strides.places[DIMS], (1, 2)
    )


@triton.jit
def tile_of(tensor, group, channels, places, sizes, strides, LAYOUT: tl.constexpr, DIMS: tl.constexpr):
    """Returns pointers of the shape (channels, places), and a mask of those that lie in the tensor.

    `channels` and `places` are each a pair: a range of indices, and their count. The strides count elements.
    """
    VECTOR: tl.constexpr = VECTOR_BITS & LAYOUT
    channel, channel_count = channels
    place, place_count = places
    tensor += aligned(group * strides.group, VECTOR)
    channel, place = channel[:, None], place[None, :]
    if ALONG_CHANNELS & LAYOUT:
        channel_count = channel_count // VECTOR * VECTOR
        place_offsets = aligned(offset_of(unravel(place, sizes, DIMS), strides.places, DIMS + 1), VECTOR)
    elif VECTOR == 1:
        place_offsets = offsets_of_row(unravel(place, sizes, DIMS), strides, DIMS)
    else:
        place_count = place_count // VECTOR * VECTOR
        first_of_vector = offset_of(unravel(place // VECTOR * VECTOR, sizes, DIMS), strides.places, DIMS + 1)
        place_offsets = aligned(first_of_vector, VECTOR) + place % VECTOR
    tensor += channel if ALONG_CHANNELS & LAYOUT else aligned(channel * strides.channel, VECTOR)
    return tensor + place_offsets, (channel < channel_count) & (place < place_count)
