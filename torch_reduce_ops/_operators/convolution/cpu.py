"""Plans convolutions for the `cpu` backend, whose kernels are in csrc/cpu/convolution/.

The kernels read float32 or float64 with the channels fastest, so other inputs are copied first.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import collapse, dense_strides
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import Program, ProgramBuilder

from .problem import CHANNELS, FIRST_SPATIAL_DIM, Axis, Convolution, WeightGradient, channels_last_strides

_DIMS = 3  # The kernels always take this many spatial dims. Missing ones come first, and have one element.
# Each tile of positions reads the whole weight. With few tiles, a copy costs more than it saves them.
_FEWEST_POSITIONS_FOR_A_COPY = 1024


class TensorLayout(NamedTuple):
    """The sizes and strides of one tensor of a `Convolution`, with all three spatial dims."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@mirrors("cpu/convolution/params.h")
class ConvolutionParams(NamedTuple):
    element: torch.dtype  # The dtype of the tensor that is written.
    input: TensorLayout
    weight: TensorLayout
    out: TensorLayout
    axes: tuple[Axis, ...]
    run_length: int  # Only for the weight's gradient.


@mirrors("cpu/convolution/params.h")
class CopyParams(NamedTuple):
    element: torch.dtype
    sizes: tuple[int, ...]
    source_strides: tuple[int, ...]
    target_strides: tuple[int, ...]


def _params(convolution: Convolution, element: torch.dtype, run_length: int = 0) -> ConvolutionParams:
    missing = _DIMS - len(convolution.axes)

    def layout(operand: Operand) -> TensorLayout:
        sizes, strides = list(operand.shape), list(operand.strides)
        sizes[FIRST_SPATIAL_DIM:FIRST_SPATIAL_DIM] = [1] * missing
        strides[FIRST_SPATIAL_DIM:FIRST_SPATIAL_DIM] = [0] * missing
        return TensorLayout(tuple(sizes), tuple(strides))

    input, weight, out = map(layout, (convolution.input, convolution.weight, convolution.out))
    axes = (Axis(0, 1, 1),) * missing + convolution.axes
    return ConvolutionParams(element, input, weight, out, axes, run_length)


def _wide_copy(builder: ProgramBuilder, source: Operand, strides: tuple[int, ...] | None = None) -> Operand:
    copy = builder.temporary(source.shape, widened(source.dtype), strides)
    builder.copy(copy, source)
    return copy


def _readable(builder: ProgramBuilder, operand: Operand, convolution: Convolution) -> Operand:
    """Returns a tensor as it is, if its dtype is wide and its channels are contiguous, or else a copy."""
    dim = 1 if convolution.is_depthwise else CHANNELS
    if operand.dtype == widened(operand.dtype) and (operand.strides[dim] == 1 or operand.shape[dim] == 1):
        return operand
    strides = channels_last_strides(tuple(operand.shape))
    places = collapse(list(zip(operand.shape, operand.strides, strides, strict=True))[FIRST_SPATIAL_DIM:])
    if len(places) != 1:
        return _wide_copy(builder, operand, strides)
    # Each matrix has a row for each place, and a column for each channel.
    first, other, channels = ((operand.shape[d], operand.strides[d], strides[d]) for d in (0, 3 - dim, dim))
    copy = builder.temporary(operand.shape, widened(operand.dtype), strides)
    params = CopyParams(operand.dtype, *zip(first, other, places[0], channels, strict=True))
    builder.add_step(cpu_launch("copy_matrices", params), operand, copy)
    return copy


def _plan_convolution(builder: ProgramBuilder, convolution: Convolution) -> None:
    weight, bias = convolution.weight, convolution.bias
    is_read_often = convolution.patch_count >= _FEWEST_POSITIONS_FOR_A_COPY
    if convolution.is_depthwise:  # Its vectors run across the groups.
        weight = _wide_copy(builder, weight, dense_strides(weight.shape, range(len(weight.shape))))
    elif weight.dtype != widened(weight.dtype) or (is_read_often and weight.strides[1] != 1):
        # The kernel reads a weight fastest if either sort of channels is contiguous.
        swap = [1, 0, *range(CHANNELS, len(weight.shape))]
        weight = _readable(builder, weight.permute(swap), convolution).permute(swap)
    if bias and not (bias.dtype == weight.dtype and bias.dense_in([1, 0])):
        bias = _wide_copy(builder, bias)
    input = _readable(builder, convolution.input, convolution)
    launcher = "depthwise_convolution" if convolution.is_depthwise else "convolution"
    for phase in convolution._replace(input=input, weight=weight).phases():
        launch = cpu_launch(launcher, _params(phase, phase.out.dtype))
        builder.add_step(launch, input, phase.weight if math.prod(phase.taps) else None, bias, phase.out)


def _plan_weight_gradient(builder: ProgramBuilder, gradient: WeightGradient) -> None:
    convolution = gradient.of
    input, grad = (
        _readable(builder, operand, convolution) for operand in (convolution.input, convolution.out)
    )
    params = _params(
        convolution._replace(input=input, out=grad), convolution.weight.dtype, gradient.run_length
    )
    launcher = "depthwise_weight_gradient" if convolution.is_depthwise else "weight_gradient"
    builder.add_step(cpu_launch(launcher, params), input, convolution.weight, None, grad)


def plan(problem: Convolution | WeightGradient) -> Program:
    builder = ProgramBuilder(torch.device("cpu"))
    if isinstance(problem, WeightGradient):
        _plan_weight_gradient(builder, problem)
        problem = problem.of
    else:
        _plan_convolution(builder, problem)
    return builder.build("depthwise" if problem.is_depthwise else "tiles")
