"""Turns a checked call into a problem for a backend (problem.py), or into a plain matrix product.

It works on Operands, which are tensors' layouts without their data.
"""

from __future__ import annotations

import math
from typing import Any

from torch_reduce_ops._core.geometry import VECTOR_BYTES, collapse
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.planner import Planner

from ..products.plan import plan_product
from ..products.problem import RUN_LENGTH
from ..products.tf32 import rounds_to_tf32
from .problem import CHANNELS, FIRST_SPATIAL_DIM, Axis, Convolution, channels_last_strides, weight_gradient_of
from .shapes import ConvolutionCall

_TENSORS = "input", "weight", "out", "bias"


def _with_groups(operand: Operand, dim: int, groups: int) -> Operand:
    """Returns a view in which `dim` is split into the groups and the channels of a group."""
    shape, strides = list(operand.shape), list(operand.strides)
    channels, stride = shape[dim] // groups, strides[dim]
    shape[dim : dim + 1], strides[dim : dim + 1] = (groups, channels), (channels * stride, stride)
    return operand.as_strided(shape, strides)


def _convolution_of(call: ConvolutionCall[Operand], out: Operand, tf32: bool) -> Convolution:
    weight = _with_groups(call.weight, 0, call.groups)
    if call.transposed:  # Its weight has the input channels first.
        weight = weight.permute([0, 2, 1, *range(FIRST_SPATIAL_DIM, len(weight.shape))])
    options = zip(call.padding, call.stride, call.dilation, strict=True)
    convolution = Convolution(
        _with_groups(call.input, 1, call.groups),
        weight,
        _with_groups(out, 1, call.groups),
        call.bias and _with_groups(call.bias, 0, call.groups),
        tuple(Axis(-padding, stride, dilation) for padding, stride, dilation in options),
        call.transposed,
    )
    # The depthwise kernels take a patch as a single run.
    if call.groups > 1 and convolution.input_channels == 1 and convolution.patch_length <= RUN_LENGTH:
        return convolution._replace(is_depthwise=True)
    return convolution._replace(tf32=tf32 and rounds_to_tf32(out.dtype, convolution.patch_length))


def _with_one_output_channel(planner: Planner, convolution: Convolution) -> Convolution:
    """Makes a group of each output channel of a depthwise convolution, by repeating the input's channels."""
    input, weight, out, bias = convolution[:4]
    if not convolution.is_depthwise or convolution.output_channels == 1:
        return convolution

    def merged(operand: Operand, dim: int) -> Operand:
        shape, strides = list(operand.shape), list(operand.strides)
        shape[dim : dim + 2], strides[dim] = (shape[dim] * shape[dim + 1], 1), strides[dim + 1]
        return operand.as_strided(shape, strides)

    shape = *out.shape[:FIRST_SPATIAL_DIM], *input.shape[FIRST_SPATIAL_DIM:]
    repeated = planner.copy_of(input.expand(shape), strides=channels_last_strides(shape))
    if convolution.transposed:  # Only this weight's channels may not follow on from group to group.
        weight = planner.copy_of(weight)
    return convolution._replace(
        input=merged(repeated, 1), weight=merged(weight, 0), out=merged(out, 1), bias=bias and merged(bias, 0)
    )


def _named(convolution: Convolution) -> tuple[Convolution, dict[str, Any]]:
    """Returns the problem with each tensor in a buffer of its own name, and what those buffers stand for."""
    buffers = {name: getattr(convolution, name) for name in _TENSORS}
    named = {name: view and view._replace(buffer=name, offset_bytes=0) for name, view in buffers.items()}
    return convolution._replace(**named), buffers


def _as_matrices(operand: Operand) -> Operand | None:
    """Returns a view of shape (batch, positions, channels) of an ungrouped tensor, if there is one."""
    dims = collapse(zip(operand.shape[FIRST_SPATIAL_DIM:], operand.strides[FIRST_SPATIAL_DIM:], strict=True))
    if len(dims) > 1:
        return None
    positions, stride = dims[0] if dims else (1, 0)
    shape = operand.shape[0], positions, operand.shape[CHANNELS]
    return operand.as_strided(shape, (operand.strides[0], stride, operand.strides[CHANNELS]))


def _plan_as_product(planner: Planner, convolution: Convolution) -> bool:
    """Plans a convolution in which each position reads only itself. Returns False for any other."""
    is_pointwise = all(axis[:2] == (0, 1) for axis in convolution.axes) and math.prod(convolution.taps) == 1
    input, out = _as_matrices(convolution.input), _as_matrices(convolution.out)
    if not (is_pointwise and convolution.groups == 1 and input and out and input.shape[1] == out.shape[1]):
        return False
    # On a GPU, rows that are not whole vectors are read faster from the convolution's channels-last copy.
    row_length = input.shape[2] if input.strides[2] == 1 else input.shape[1]
    if out.device.type == "cuda" and row_length * out.dtype.itemsize % VECTOR_BYTES:
        return False
    weight, bias = convolution.weight, convolution.bias
    right = weight.as_strided(weight.shape[CHANNELS:0:-1], weight.strides[CHANNELS:0:-1])
    plan_product(planner, input, right, bias, out, tf32=convolution.tf32)
    return True


def plan_convolution(planner: Planner, call: ConvolutionCall[Operand], out: Operand, tf32: bool) -> None:
    if math.prod(out.shape) == 0:
        return
    convolution = _convolution_of(call, out, tf32)
    if not _plan_as_product(planner, convolution):
        problem, buffers = _named(_with_one_output_channel(planner, convolution))
        planner.solve(problem, **buffers)


def plan_weight_gradient(planner: Planner, call: ConvolutionCall[Operand], grad: Operand, tf32: bool) -> None:
    """Adds the steps that write `call.weight`, given the gradient of the call's result."""
    if math.prod(grad.shape) == 0:
        planner.fill(call.weight, 0)
        return
    convolution, buffers = _named(_with_one_output_channel(planner, _convolution_of(call, grad, tf32)))
    planner.solve(weight_gradient_of(convolution), **buffers)
