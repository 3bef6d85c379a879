"""Checks the arguments of a convolution as torch does, and works out its result's shape and memory format.

Tensors are `Operand`s here, which are layouts without data. Their sizes are symbolic while a compiler traces.
`known(condition)` is the condition itself, or False if it depends on data that the compiler cannot see.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic

import torch
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dtypes import FLOATS, check_dtype
from torch_reduce_ops._core.geometry import dense_strides
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.rules import TensorT

_OPTIONS_OF_A_DIM = "stride", "padding", "dilation", "output_padding"


class ConvolutionCall(NamedTuple, Generic[TensorT]):
    input: TensorT
    weight: TensorT
    bias: TensorT | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


def _require(condition: Any, message: str) -> None:
    if known(torch.sym_not(condition)):
        raise RuntimeError(f"redux::convolution: {message}")


def with_an_option_for_each_dim(call: ConvolutionCall[Any]) -> ConvolutionCall[Any]:
    """Returns the call with each option that was given once repeated for every spatial dim."""
    rank = len(call.weight.shape)
    _require(rank >= 3, f"weight should have at least three dimensions, but has {rank}")
    _require(rank <= 5, f"there may be one to three spatial dims, but the weight has {rank - 2}")
    options = {}
    for name in _OPTIONS_OF_A_DIM:
        given = list(getattr(call, name))
        if len(given) not in (1, rank - 2):
            raise RuntimeError(
                f"redux::convolution: expected {name} to be a single integer value or a list of {rank - 2} "
                f"values to match the convolution dimensions, but got {name}={given}"
            )
        options[name] = given * (rank - 2) if len(given) == 1 else given
    return call._replace(**options)  # type: ignore[arg-type]


def _check_options(call: ConvolutionCall[Operand]) -> None:
    _require(call.groups > 0, "non-positive groups is not supported")
    for stride, padding, dilation, extra in zip(
        *(getattr(call, name) for name in _OPTIONS_OF_A_DIM), strict=True
    ):
        _require(padding >= 0, "negative padding is not supported")
        _require(extra >= 0, "negative output_padding is not supported")
        _require(stride > 0, "non-positive stride is not supported")
        _require(dilation > 0, "dilation should be greater than zero")
        if call.transposed:
            _require(
                (extra < stride) | (extra < dilation),
                "output padding must be smaller than either stride or dilation",
            )


def _check_tensors(call: ConvolutionCall[Operand]) -> int:
    """Checks all but the spatial sizes, and returns the number of output channels."""
    input, weight, bias = call[:3]
    input_shape, weight_shape, groups = list(input.shape), list(weight.shape), call.groups
    check_dtype("convolution", input.dtype, FLOATS)
    check_same_device("convolution", input, weight, bias)
    for name, other in (("weight", weight), ("bias", bias or input)):
        _require(
            other.dtype == input.dtype,
            f"Input type ({input.dtype}) and {name} type ({other.dtype}) should be the same",
        )
    _require(
        len(input_shape) == len(weight_shape),
        f"Expected {len(weight_shape)}-dimensional input for {len(weight_shape)}-dimensional weight "
        f"{weight_shape}, but got {len(input_shape)}-dimensional input of size {input_shape} instead",
    )
    expected = f"Given groups={groups}, expected weight to be"
    but = f"at dimension 0, but got weight of size {weight_shape} instead"
    _require(weight_shape[0] >= groups, f"{expected} at least {groups} {but}")
    _require(weight_shape[0] % groups == 0, f"{expected} divisible by {groups} {but}")
    input_channels, output_channels = weight_shape[1] * groups, weight_shape[0]
    if call.transposed:
        input_channels, output_channels = output_channels, input_channels
    given = "Given transposed=1," if call.transposed else f"Given groups={groups},"
    _require(
        input_shape[1] == input_channels,
        f"{given} weight of size {weight_shape}, expected input{input_shape} to have {input_channels} "
        f"channels, but got {input_shape[1]} channels instead",
    )
    if bias:
        _require(
            same_shape(bias.shape, [output_channels]),
            f"{given if call.transposed else 'Given'} weight of size {weight_shape}, expected "
            f"bias to be 1-dimensional with {output_channels} elements, but got bias of size "
            f"{list(bias.shape)} instead",
        )
    return output_channels


def _positions(call: ConvolutionCall[Operand]) -> list[int]:
    """Checks the spatial sizes, and returns those of the result."""
    sizes, taps = call.input.shape[2:], call.weight.shape[2:]
    extents = [dilation * (count - 1) + 1 for count, dilation in zip(taps, call.dilation, strict=True)]
    has_samples = not (known(call.input.shape[0] == 0) or known(call.input.shape[1] == 0))
    for size, count in zip(sizes, taps, strict=True):
        _require(count > 0, f"kernel size should be greater than zero, but got {list(taps)}")
        if has_samples:
            shape = list(call.input.shape)
            _require(size > 0, f"Only zero batch or zero channel inputs are supported, but got {shape}")
    if call.transposed:
        options = zip(sizes, extents, call.stride, call.padding, call.output_padding, strict=True)
        positions = [
            (size - 1) * stride - 2 * pad + extent + extra for size, extent, stride, pad, extra in options
        ]
        for count in positions:
            _require(
                count >= int(has_samples), f"Calculated output size: {positions}. Output size is too small"
            )
        return positions
    padded = [size + 2 * padding for size, padding in zip(sizes, call.padding, strict=True)]
    for size, extent in zip(padded, extents, strict=True):
        _require(
            size >= extent,
            f"Calculated padded input size per channel: ({' x '.join(map(str, padded))}). Kernel size: "
            f"({' x '.join(map(str, extents))}). Kernel size can't be greater than actual input size",
        )
    return [
        (size - extent) // stride + 1
        for size, extent, stride in zip(padded, extents, call.stride, strict=True)
    ]


def _channels_last_order(rank: int) -> list[int]:
    return [1, *range(rank - 1, 1, -1), 0]


def suggests_channels_last(operand: Operand) -> bool:
    """Whether torch takes these strides for channels-last. It takes ambiguous ones for contiguous."""
    shape, strides = operand.shape, operand.strides
    least = strides[1]
    if len(shape) < 4 or known(least == 0):
        return False
    for dim in _channels_last_order(len(shape)):
        if known(shape[dim] == 0) or known(strides[dim] < least) or (dim == 0 and known(least == strides[1])):
            return False
        least = strides[dim] * shape[dim]
    return True


def laid_out(shape: Sequence[int], like: Operand, channels_last: bool) -> Operand:
    """Returns a dense layout in one of the two memory formats, with the dtype and device of `like`."""
    result = Operand.contiguous(shape, like.dtype, like.device)
    if channels_last:
        return result._replace(strides=dense_strides(shape, _channels_last_order(len(shape))))
    return result


def result_of(call: ConvolutionCall[Operand]) -> Operand:
    """Checks a call, and returns the layout of its result."""
    call = with_an_option_for_each_dim(call)
    _check_options(call)
    input, channels = call.input, _check_tensors(call)
    # As in torch, an input without channels gives a result without channels.
    shape = input.shape[0], 0 if known(input.shape[1] == 0) else channels, *_positions(call)
    # torch has channels-last kernels for float64 only in two dims on the CPU.
    may_be_channels_last = input.dtype != torch.float64 or (input.device.type == "cpu" and len(shape) == 4)
    return laid_out(shape, input, may_be_channels_last and any(map(suggests_channels_last, call[:2])))
