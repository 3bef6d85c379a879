"""Covers pooling, interpolation and the gradients of padding, which treat each channel by itself.

A *plane* is one channel of one sample. torch computes each plane in a fixed order, with two exceptions:

- Some operators have several kernels, which round differently. torch chooses among them by the memory format,
  the number of channels and the threads. Their covers always pass a contiguous batch of single planes.
- On a GPU, some gradients are added with atomics. Their covers use resampling.py instead.

A *cover* stands in for one of torch's operators under `invariant` (`_runtime/covers.py`). If it returns
NotImplemented, torch's own kernel takes the call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._operators.convolution.shapes import suggests_channels_last
from torch_reduce_ops._runtime.covers import EAGER_ONLY, Function, add_covers, covers

from . import resampling
from .opaque import has_float_input, keep_eager_kernels

# These are safe as they are, which a test shows on each device. But a compiler would sum in its own order.
_SAFE_WHEN_EAGER = """
    avg_pool2d avg_pool3d max_pool2d_with_indices_backward col2im unfold_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward
"""
_WITH_SEVERAL_KERNELS = "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "avg_pool2d_backward"
_INTERPOLATIONS: dict[str, Function] = {
    "upsample_linear1d": resampling.linear_taps,
    "upsample_bilinear2d": resampling.linear_taps,
    "upsample_trilinear3d": resampling.linear_taps,
    "upsample_bicubic2d": resampling.cubic_taps,
    "_upsample_bilinear2d_aa": partial(resampling.antialiased_taps, is_cubic=False),
    "_upsample_bicubic2d_aa": partial(resampling.antialiased_taps, is_cubic=True),
}


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """Returns the memory format that torch gives a result which it computes from this tensor."""
    if tensor.dim() in (4, 5) and suggests_channels_last(Operand.of(tensor)):
        return torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def _on_single_planes(name: str, dims: int, first: Tensor, *others: Any) -> Any:
    """Calls the operator again with each tensor as a contiguous batch of single planes, unless it is one."""
    leading, count = first.shape[:-dims], math.prod(first.shape[:-dims])
    tensors = [first, *filter(torch.is_tensor, others)]
    is_interpolation = "upsample" in name
    has_valid_shapes = len(leading) in (2, 2 if is_interpolation else 1) and first.numel() > 0
    if not has_valid_shapes or any(tensor.shape[:-dims] != leading for tensor in tensors):
        return NotImplemented

    def as_planes(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return argument.reshape(-1).contiguous().view(count, 1, *argument.shape[-dims:])
        # An interpolation's gradient is given the shape of the input.
        is_shape = is_interpolation and isinstance(argument, list) and len(argument) == first.dim()
        return [count, 1, *argument[2:]] if is_shape and tuple(argument[:2]) == leading else argument

    planes = list(map(as_planes, (first, *others)))
    if list(map(Operand.of, tensors)) == [Operand.of(plane) for plane in planes if isinstance(plane, Tensor)]:
        return NotImplemented
    result = getattr(torch.ops.aten, name).default(*planes)
    result = torch.ops.aten._unsafe_view(result, (*leading, *result.shape[2:]))
    keeps_format = len(leading) == 2 and name != "_adaptive_avg_pool3d"
    return result.contiguous(memory_format=memory_format_of(tensors[-1])) if keeps_format else result


def _interpolate(name: str, dims: int, input: Tensor, *options: Any) -> Any:
    """On a GPU, only the bilinear one has a second kernel, which is for channels-last inputs."""
    has_several_kernels = input.is_cpu or (name == "upsample_bilinear2d" and not input.is_contiguous())
    return _on_single_planes(name, dims, input, *options) if has_several_kernels else NotImplemented


def _gradient(name: str, dims: int, ordered: Function, grad: Tensor, *others: Any) -> Any:
    if grad.is_cpu or not grad.numel():
        return _on_single_planes(name, dims, grad, *others)
    return ordered(grad, *others)


def _spatial_dims(name: str) -> int:
    return next(int(letter) for letter in name if letter.isdigit())


def _cover(name: str, compute: Function, *arguments: Any) -> None:
    add_covers(
        name, EAGER_ONLY, compute=partial(compute, name, _spatial_dims(name), *arguments), with_complex=True
    )
    keep_eager_kernels(name, has_float_input)


ORDERED_GRADIENTS: dict[str, Function] = {
    **{
        f"{name}_backward": partial(resampling.interpolation_gradient, taps)
        for name, taps in _INTERPOLATIONS.items()
    },
    **{f"reflection_pad{dims}d_backward": partial(resampling.padding_gradient, True) for dims in (1, 2, 3)},
    **{f"replication_pad{dims}d_backward": partial(resampling.padding_gradient, False) for dims in (1, 2, 3)},
    **{
        f"_adaptive_avg_pool{dims}d_backward": partial(resampling.adaptive_mean_gradient, dims)
        for dims in (2, 3)
    },
    **{f"adaptive_max_pool{dims}d_backward": partial(resampling.maximum_gradient, dims) for dims in (2, 3)},
    **{f"fractional_max_pool{dims}d_backward": partial(resampling.maximum_gradient, dims) for dims in (2, 3)},
    "max_pool3d_with_indices_backward": partial(resampling.maximum_gradient, 3),
    "avg_pool3d_backward": resampling.mean_gradient,
}
"""What replaces each of torch's gradients that adds with atomics on a GPU. It has the same parameters."""


SAFE_OPERATORS = *_SAFE_WHEN_EAGER.split(), *_INTERPOLATIONS, *_WITH_SEVERAL_KERNELS, *ORDERED_GRADIENTS
"""With the covers here, every call of these is safe."""

keep_eager_kernels(_SAFE_WHEN_EAGER, has_float_input)
for _name in _INTERPOLATIONS:
    _cover(_name, _interpolate)
for _name in _WITH_SEVERAL_KERNELS:
    _cover(_name, _on_single_planes)
for _name, _ordered in ORDERED_GRADIENTS.items():
    _cover(_name, _gradient, _ordered)


@covers("max_unpool2d max_unpool3d")
def _max_unpool(input: Tensor, indices: Tensor, sizes: Sequence[int], *_pooling: Any) -> Any:
    """Writes with `scatter`, in which the last write to a repeated index wins."""
    dims = len(sizes)
    if input.shape != indices.shape or input.dim() - dims not in (1, 2) or indices.dtype != torch.int64:
        return NotImplemented
    planes = input.new_zeros((*input.shape[:-dims], math.prod(sizes)))
    result = planes.scatter(-1, indices.flatten(-dims), input.flatten(-dims))
    result = torch.ops.aten._unsafe_view(result, (*input.shape[:-dims], *sizes))
    return result.contiguous(memory_format=memory_format_of(input)) if dims == 2 and input.is_cpu else result
