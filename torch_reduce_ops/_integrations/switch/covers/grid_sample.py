"""Covers `grid_sample`, whose GPU kernels add the input's gradient with atomics.

The result and the grid's gradient are computed for each point by itself, so torch's own kernels stay. The
input's gradient is added here with `index_add`, which under `invariant` adds in the order of the points. A
point reads a few pixels along each dim, which are its *taps*.

A *cover* stands in for one of torch's operators under `invariant` (`_runtime/covers.py`). If it returns
NotImplemented, torch's own kernel takes the call.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._runtime.covers import EAGER_ONLY, covers

from .opaque import has_float_input, keep_eager_kernels
from .resampling import Taps, cubic_weights

aten = torch.ops.aten


class _Mode(IntEnum):
    LINEAR, NEAREST, CUBIC = range(3)


class _Padding(IntEnum):
    ZEROS, BORDER, REFLECTION = range(3)


def _brought_inside(coordinates: Tensor, size: int, padding: int, aligns_corners: bool) -> Tensor:
    if padding == _Padding.REFLECTION:
        edge, span = (0, max(size - 1, 1)) if aligns_corners else (-0.5, size)
        coordinates = edge + span - ((coordinates - edge).abs() % (2 * span) - span).abs()
    return coordinates if padding == _Padding.ZEROS else coordinates.nan_to_num(0).clamp(0, size - 1)


def _taps(along: Tensor, size: int, mode: int, padding: int, aligns_corners: bool) -> Taps:
    """Returns the taps along one dim, given a column with each point's coordinate between -1 and 1."""
    centres = (along + 1) / 2 * (size - 1) if aligns_corners else ((along + 1) * size - 1) / 2
    if mode == _Mode.CUBIC:
        indices = centres.floor() + torch.arange(-1, 3, device=along.device)
        return Taps(_brought_inside(indices, size, padding, aligns_corners), cubic_weights(indices - centres))
    centres = _brought_inside(centres, size, padding, aligns_corners)
    indices = centres.floor() + torch.arange(2, device=along.device)
    return Taps(indices, 1 - (indices - centres).abs())


def _nearest_taps(grid: Tensor, sizes: Sequence[int], *options: Any) -> list[Taps]:
    """Samples an image of coordinates, so that a point between two pixels gets the one that torch took."""
    ranges = [torch.arange(1, size + 1, dtype=grid.dtype, device=grid.device) for size in sizes]
    image = torch.stack(torch.meshgrid(*ranges, indexing="ij")).expand(len(grid), -1, *sizes)
    indices = torch.grid_sampler(image, grid, *options).transpose(0, 1).reshape(len(sizes), -1, 1) - 1
    return [Taps(along, torch.ones_like(along)) for along in indices]


def input_gradient(grad: Tensor, input: Tensor, grid: Tensor, mode: int, *options: Any) -> Tensor:
    """Adds one combination of the dims' taps at a time, for all the points."""
    (batch, channels, *sizes), grid = input.shape, grid.to(widened(grid.dtype))
    if mode == _Mode.NEAREST:
        taps = _nearest_taps(grid, sizes, mode, *options)
    else:  # A point of the grid has the last dim's coordinate first.
        columns = grid.reshape(-1, len(sizes), 1).unbind(1)[::-1]
        taps = [_taps(along, size, mode, *options) for along, size in zip(columns, sizes, strict=True)]
    grads, pixels = grad.movedim(1, -1).reshape(-1, channels), batch * math.prod(sizes)
    samples = torch.arange(batch, device=grid.device).repeat_interleave(len(grads) // batch)
    totals = grid.new_zeros(pixels + len(grads), channels)
    # A tap outside the input goes to a spare row of its own, since a long sum into one row would be slow.
    spare_rows = torch.arange(pixels, len(totals), device=grid.device)
    for choice in itertools.product(range(taps[0].indices.shape[1]), repeat=len(sizes)):
        rows, terms, is_inside = samples, grads, torch.ones_like(samples, dtype=torch.bool)
        for (indices, weights), tap, size in zip(taps, choice, sizes, strict=True):
            is_inside = is_inside & (indices[:, tap] >= 0) & (indices[:, tap] < size)
            rows, terms = rows * size + indices[:, tap].long(), terms * weights[:, tap, None]
        totals.index_add_(0, rows.where(is_inside, spare_rows), terms)
    gradient = totals[:pixels].view(batch, *sizes, channels).movedim(-1, 1)
    return gradient.to(input.dtype, memory_format=torch.contiguous_format, copy=True)


@covers("grid_sampler_2d", EAGER_ONLY)
def _sample(input: Tensor, grid: Tensor, *options: Any) -> Any:
    """On the CPU, torch has a loop for each layout of the grid, and they round differently."""
    if grid.is_cpu and not grid.is_contiguous():
        return aten.grid_sampler_2d(input, grid.contiguous(), *options)
    return NotImplemented


@covers("grid_sampler_2d_backward grid_sampler_3d_backward", EAGER_ONLY)
def _gradients(grad: Tensor, input: Tensor, grid: Tensor, *others: Any) -> Any:
    """The last of `others` says which of the two gradients are wanted."""
    *options, (wants_input, _) = others
    if not wants_input or not grad.numel():
        return NotImplemented
    torchs = aten.grid_sampler_2d_backward if grid.shape[-1] == 2 else aten.grid_sampler_3d_backward
    if grad.is_cpu:  # torch adds in a fixed order there, which depends on the grid's strides.
        return NotImplemented if grid.is_contiguous() else torchs(grad, input, grid.contiguous(), *others)
    return input_gradient(grad, input, grid, *options), torchs(grad, input, grid, *options, [False, True])[1]


# torch sends only these options to cuDNN, and only for small tensors. Its own kernels then take those too.
_CUDNN_OPTIONS = int(_Mode.LINEAR), int(_Padding.ZEROS), True


@covers("cudnn_grid_sampler")
def _instead_of_cudnn(input: Tensor, grid: Tensor) -> Any:
    return aten.grid_sampler_2d(input, grid, *_CUDNN_OPTIONS)


@covers("cudnn_grid_sampler_backward")
def _gradients_instead_of_cudnn(input: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad, input, grid, *_CUDNN_OPTIONS, [True, True])


keep_eager_kernels(
    "grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward", has_float_input
)
