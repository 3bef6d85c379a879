"""Plans depthwise convolutions and their weights' gradients, on the kernels of depthwise_kernels.py.

Those kernels see all the channels as one group. A *strip* is some neighbouring positions along the last dim,
which one thread takes.
"""

from __future__ import annotations

import math
from typing import Any

from torch_reduce_ops._backends.triton.builder import TritonBuilder, pointer
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div
from torch_reduce_ops._core.operand import Operand

from ..problem import CHANNELS, STRIP_LENGTH, STRIPS_OF_A_RUN, Convolution, WeightGradient
from . import tuning
from .copies import add_copy, as_one_group
from .depthwise_kernels import depthwise_gradient_kernel, depthwise_kernel
from .fold import add_fold
from .indexing import (
    ALONG_CHANNELS,
    aligned_pointer,
    channel_vector,
    count,
    divisor,
    divisors,
    in_units_of,
    strides_of,
    window_of,
)

_ALONG_CHANNELS = int(ALONG_CHANNELS.value)


def _vector(operand: Operand, longest: int) -> int:
    """Returns the vector along the channels of a tensor with one group, or 0 if they are not contiguous."""
    return min(channel_vector(operand), longest)


def _tensor_arguments(name: str, operand: Operand, longest_vector: int) -> dict[str, Any]:
    """Returns a tensor with one group, its strides and its layout code, under the kernels' names for them."""
    vector = _vector(operand, longest_vector)
    code = _ALONG_CHANNELS | vector if vector else 1
    strides = in_units_of(vector or 1, operand)
    return {name: aligned_pointer(operand, code), f"{name}_strides": strides, name.upper(): code}


def _unrolled_taps(convolution: Convolution) -> int:
    """Returns how many taps of the last dim form a set, over which a kernel's loop is unrolled."""
    taps = convolution.taps[-1]
    return max(length for length in range(1, tuning.MOST_UNROLLED_TAPS + 1) if max(taps, 1) % length == 0)


def _common_arguments(convolution: Convolution, strip: int) -> dict[str, Any]:
    (*lines, line_length), taps = convolution.positions, _unrolled_taps(convolution)
    strips_of_a_line = ceil_div(line_length, strip)
    tap_sets = *convolution.taps[:-1], convolution.taps[-1] // taps
    window = window_of(convolution)._replace(
        positions=divisors([*lines, strips_of_a_line]), taps=divisors(tap_sets)
    )
    return {
        "window": window,
        "channels": count(convolution.groups),
        "strips": count(convolution.patch_count // line_length * strips_of_a_line),
        "line_length": count(line_length),
        "tap_sets": count(math.prod(tap_sets)),
        "STRIP": strip,
        "TAPS": taps,
        "STRIDE": convolution.axes[-1].stride,
        "DILATION": convolution.axes[-1].dilation,
        "DIMS": len(convolution.axes),
    }


def _with_one_group(weight: Operand) -> Operand:
    """Returns a view of the weight with the dims of an input: one sample, one group, and the channels."""
    return weight.permute([1, CHANNELS, 0, *range(CHANNELS + 1, len(weight.shape))])


def add_convolution(builder: TritonBuilder, convolution: Convolution) -> None:
    input, bias = as_one_group(convolution.input), convolution.bias
    tile = tuning.DEPTHWISE_TILES[
        bool(channel_vector(input)), bool(channel_vector(as_one_group(convolution.out)))
    ]
    weight = _with_one_group(convolution.weight)
    if _vector(weight, tile.vector) < _vector(input, tile.vector):  # The two are read with the same vectors.
        copy = add_copy(builder, weight, convolution.groups)
        convolution = convolution._replace(weight=copy.permute([CHANNELS, 0, 1, *range(3, len(copy.shape))]))
    for phase in convolution.phases():
        # A step of decoding has a single position, and would waste the rest of a strip.
        common = _common_arguments(phase, strip=STRIP_LENGTH if phase.positions[-1] > 1 else 1)
        builder.launch(
            depthwise_kernel,
            programs=ceil_div(phase.groups, tile.channels) * ceil_div(common["strips"], tile.columns),
            warps=tile.warps,
            stages=1,
            **common,
            **_tensor_arguments("input", input, tile.vector),
            **_tensor_arguments("weight", _with_one_group(phase.weight), tile.vector),
            **_tensor_arguments("out", as_one_group(phase.out), tile.vector),
            band=count(min(tile.band, ceil_div(phase.groups, tile.channels))),
            bias=pointer(bias, input.dtype),
            bias_stride=bias.strides[0] if bias else 0,
            HEIGHT=tile.channels,
            WIDTH=tile.columns,
            DENSE_LINES=strides_of(input)[-1] == 1,
            ONE_SET=common["tap_sets"] == 1,
            HAS_BIAS=bias is not None,
        )


def add_weight_gradient(builder: TritonBuilder, gradient: WeightGradient) -> None:
    convolution, tile, channels = gradient.of, tuning.DEPTHWISE_GRADIENT_TILE, gradient.of.groups
    vector = math.gcd(channels, tile.vector, VECTOR_BYTES // convolution.input.dtype.itemsize)
    input, grad = (
        operand if channel_vector(operand) >= vector else add_copy(builder, operand, channels)
        for operand in map(as_one_group, (convolution.input, convolution.out))
    )
    weight, taps = convolution.weight, math.prod(convolution.taps)
    totals = builder.temporary((gradient.runs, 1, taps, channels), widened(weight.dtype))
    common = _common_arguments(convolution, STRIP_LENGTH)
    columns = count(gradient.runs * common["tap_sets"])
    common["tap_sets"] = divisor(common["tap_sets"])
    builder.launch(
        depthwise_gradient_kernel,
        programs=ceil_div(channels, tile.channels) * ceil_div(columns, tile.columns),
        warps=tile.warps,
        stages=1,
        **common,
        **_tensor_arguments("input", input, vector),
        **_tensor_arguments("grad", grad, vector),
        totals=pointer(totals, totals.dtype, min(vector * totals.dtype.itemsize, VECTOR_BYTES)),
        HEIGHT=tile.channels,
        WIDTH=tile.columns,
        RUN_STRIPS=STRIPS_OF_A_RUN,
        LAYOUT=_ALONG_CHANNELS | vector,
    )
    add_fold(builder, totals, weight.as_strided((1, taps, channels), (0, 1, taps)))
