"""Copies an operand so that its channels are contiguous and aligned, which is how the kernels read them.

The copy may also pad each group's channels with zeros, and round them to TF32.
"""

# mypy: disable-error-code="no-untyped-def"
import math

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.builder import TritonBuilder
from torch_reduce_ops._backends.triton.dot import tf32_rounding, to_tf32
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two
from torch_reduce_ops._core.operand import Operand

from ..problem import CHANNELS, FIRST_SPATIAL_DIM, channels_last_strides
from . import tuning
from .indexing import (
    aligned_pointer,
    channel_vector,
    count,
    divisors,
    in_elements,
    in_units_of,
    layout_code,
    tile_of,
)


@triton.jit
def channels_last_kernel(
    source,
    copy,
    sizes,  # The spatial sizes, as Divisors.
    strides,  # The source's.
    places,  # The number of places in the whole batch.
    groups,
    channels,
    copy_vectors,  # The length of a group's channels in the copy, in vectors.
    CHANNELS_OF_A_TILE: tl.constexpr,
    PLACES_OF_A_TILE: tl.constexpr,
    SOURCE: tl.constexpr,  # The source's layout code.
    VECTOR: tl.constexpr,  # The elements of one store.
    DIMS: tl.constexpr,
    TF32: tl.constexpr,  # 0, or how to round to TF32.
):
    """Each program copies one tile of one group, to a tensor of the shape (places, groups, channels)."""
    tiles_of_a_group = tl.cdiv(copy_vectors * VECTOR, CHANNELS_OF_A_TILE)
    tile = tl.program_id(0)
    channel = tile % tiles_of_a_group * CHANNELS_OF_A_TILE + tl.arange(0, CHANNELS_OF_A_TILE)
    group = tile // tiles_of_a_group % groups
    place = tile // tiles_of_a_group // groups * PLACES_OF_A_TILE + tl.arange(0, PLACES_OF_A_TILE)
    pointers, mask = tile_of(
        source, group, (channel, channels), (place, places), sizes, strides, SOURCE, DIMS
    )
    values = tl.load(pointers, mask, 0.0)
    if TF32:
        values = to_tf32(values, TF32)
    rows = copy + in_elements((place.to(tl.int64) * groups + group) * copy_vectors, VECTOR)
    in_copy = (channel < copy_vectors * VECTOR)[:, None] & (place < places)[None, :]
    tl.store(rows[None, :] + channel[:, None], values, in_copy)


def as_one_group(operand: Operand) -> Operand:
    """Returns a view with all the channels in one group, or the operand itself if its strides allow none."""
    samples, groups, channels, *sizes = operand.shape
    sample_stride, group_stride, channel_stride, *strides = operand.strides
    if channels > 1 and group_stride != channels * channel_stride:
        return operand
    strides = [sample_stride, 0, channel_stride if channels > 1 else group_stride, *strides]
    return operand.as_strided((samples, 1, groups * channels, *sizes), strides)


def add_copy(builder: TritonBuilder, source: Operand, channels: int, tf32: bool = False) -> Operand:
    """Returns a dense channels-last copy of a tensor with an input's dims, padded to so many channels."""
    shape = *source.shape[:CHANNELS], channels, *source.shape[FIRST_SPATIAL_DIM:]
    result = copy = builder.temporary(shape, source.dtype, channels_last_strides(shape))
    if channels == source.shape[CHANNELS] and as_one_group(source).shape[1] == 1:  # Its tiles are then wider.
        source, copy = as_one_group(source), as_one_group(copy)
    samples, groups, channels, *sizes = copy.shape
    places, vector, code = samples * math.prod(sizes), channel_vector(copy), layout_code(source)
    tile_channels = min(
        max(next_power_of_two(channels), tuning.FEWEST_COPIED_CHANNELS), tuning.MOST_COPIED_CHANNELS
    )
    tile_places = tuning.COPY_TILE_ELEMENTS // tile_channels
    builder.launch(
        channels_last_kernel,
        programs=ceil_div(places, tile_places) * groups * ceil_div(channels, tile_channels),
        warps=4,
        source=aligned_pointer(source, code),
        copy=aligned_pointer(copy, vector),
        sizes=divisors(sizes),
        strides=in_units_of(1, source),
        places=count(places),
        groups=count(groups),
        channels=count(source.shape[CHANNELS]),
        copy_vectors=count(channels // vector),
        CHANNELS_OF_A_TILE=tile_channels,
        PLACES_OF_A_TILE=tile_places,
        SOURCE=code,
        VECTOR=vector,
        DIMS=len(sizes),
        TF32=tf32_rounding(builder.gpu.architecture) if tf32 else 0,
    )
    return result
