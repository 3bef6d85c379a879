"""The gradients of pooling, interpolation and padding, added in a fixed order. planes.py uses them on a GPU.

Along each spatial dim, these operators make a result from a few input elements, which are its *taps*. The
gradient sends each result's gradient back to its taps, one dim after another. It does so with `index_add`,
which under `invariant` adds in the order of the results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened


class Taps(NamedTuple):
    """The taps of every result along one dim, in the shape (results, taps of a result)."""

    indices: Tensor  # The input's size marks an entry that is no tap.
    weights: Tensor


def _spread(grad: Tensor, sizes: Sequence[int], taps_of: Callable[[int, Tensor], Taps]) -> Tensor:
    """Returns the gradient of an input whose last dims have these sizes.

    `taps_of` takes the number of a spatial dim, and a column with the index of each result as a float.
    """
    if grad.is_complex():
        return torch.complex(_spread(grad.real, sizes, taps_of), _spread(grad.imag, sizes, taps_of))
    wide = grad.to(widened(grad.dtype))
    for number, size in reversed(list(enumerate(sizes))):
        dim = grad.dim() - len(sizes) + number
        results = torch.arange(grad.shape[dim], dtype=torch.float64, device=grad.device)[:, None]
        indices, weights = taps_of(number, results)
        rows = wide.movedim(dim, 0)
        terms = (
            rows.contiguous().view(len(rows), 1, -1) * weights.to(wide.dtype).expand_as(indices)[..., None]
        )
        totals = terms.new_zeros(size + 1, terms.shape[-1]).index_add_(
            0, indices.long().flatten(), terms.flatten(0, 1)
        )
        wide = totals[:size].view(size, *rows.shape[1:]).movedim(0, dim)
    return wide.to(grad.dtype, memory_format=torch.contiguous_format, copy=True)


def _steps(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def cubic_weights(distances: Tensor, sharpness: float = -0.75) -> Tensor:
    """Returns Keys's cubic kernel at these distances."""
    x = distances.abs()
    near, far = ((sharpness + 2) * x - (sharpness + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * sharpness
    return torch.where(x < 1, near, torch.where(x < 2, far, 0))


def _centres(results: Tensor, scale: float, aligns_corners: bool) -> Tensor:
    return results * scale if aligns_corners else (results + 0.5) * scale - 0.5


def linear_taps(results: Tensor, size: int, scale: float, aligns_corners: bool) -> Taps:
    centres = _centres(results, scale, aligns_corners).clamp(0, size - 1)
    indices = centres.floor() + _steps(2, results)
    return Taps(indices.clamp(max=size - 1), 1 - (indices - centres).abs())


def cubic_taps(results: Tensor, size: int, scale: float, aligns_corners: bool) -> Taps:
    centres = _centres(results, scale, aligns_corners)
    indices = centres.floor() - 1 + _steps(4, results)
    return Taps(indices.clamp(0, size - 1), cubic_weights(indices - centres))


def antialiased_taps(results: Tensor, size: int, scale: float, aligns_corners: bool, is_cubic: bool) -> Taps:
    """Where the image shrinks, the filter is stretched by as much. Each result's weights add up to 1."""
    stretch, centres = max(scale, 1), (results + 0.5) * scale
    reach = stretch * (2 if is_cubic else 1)
    indices = (centres - reach + 0.5).floor().clamp(min=0) + _steps(2 * math.ceil(reach) + 1, results)
    is_tap = indices < (centres + reach + 0.5).floor().clamp(max=size)
    distances = (indices + 0.5 - centres) / stretch
    weights = (cubic_weights(distances, -0.5) if is_cubic else (1 - distances.abs()).clamp(min=0)) * is_tap
    totals = weights.sum(1, keepdim=True)
    return Taps(indices.where(is_tap, size), weights / totals.where(totals != 0, 1))


def interpolation_gradient(
    taps: Callable[..., Taps],
    grad: Tensor,
    counts: Sequence[int],
    shape: Sequence[int],
    aligns_corners: bool,
    *factors: float | None,
) -> Tensor:
    """`counts` are the result's spatial sizes, and `factors` are the scale factors that the user gave."""
    sizes = list(shape[2:])
    if sizes == list(counts):  # torch then copies the input, whatever the factors are.
        return grad.clone()

    def taps_of(dim: int, results: Tensor) -> Taps:
        size, count, factor = sizes[dim], counts[dim], factors[dim] if dim < len(factors) else None
        scale = (
            (size - 1) / max(count - 1, 1) * (count > 1)
            if aligns_corners
            else 1 / factor
            if factor
            else size / count
        )
        return taps(results, size, scale, aligns_corners)

    return _spread(grad, sizes, taps_of)


def padding_gradient(reflects: bool, grad: Tensor, input: Tensor, widths: Sequence[int]) -> Tensor:
    """`widths` has a pair for each spatial dim, the last dim first. Without `reflects`, the edge repeats."""
    sizes = input.shape[-len(widths) // 2 :]

    def taps_of(dim: int, results: Tensor) -> Taps:
        indices, last = results - widths[-2 - 2 * dim], sizes[dim] - 1
        return Taps(
            last - (last - indices.abs()).abs() if reflects else indices.clamp(0, last), results.new_ones(1)
        )

    return _spread(grad, sizes, taps_of)


def _window_taps(starts: Tensor, ends: Tensor, longest: int, size: int, divisors: Tensor) -> Taps:
    indices = starts + _steps(longest, starts)
    return Taps(indices.where(indices < ends, size), 1 / divisors)


def adaptive_mean_gradient(dims: int, grad: Tensor, input: Tensor) -> Tensor:
    sizes = input.shape[-dims:]

    def taps_of(dim: int, results: Tensor) -> Taps:
        size, count, numbers = sizes[dim], len(results), results.long()
        starts, ends = (
            (numbers * size // count).double(),
            (((numbers + 1) * size + count - 1) // count).double(),
        )
        return _window_taps(starts, ends, size // count + 2 * bool(size % count), size, ends - starts)

    return _spread(grad, sizes, taps_of)


def mean_gradient(
    grad: Tensor,
    input: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    _ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    """The gradient of `avg_pool3d`. An option may have one number for all three dims."""
    sizes = input.shape[-3:]

    def taps_of(dim: int, results: Tensor) -> Taps:
        length, step, margin = (option[dim % len(option)] for option in (kernel, stride or kernel, padding))
        padded_starts = results * step - margin
        padded_ends = (padded_starts + length).clamp(max=sizes[dim] + margin)
        starts, ends = padded_starts.clamp(min=0), padded_ends.clamp(max=sizes[dim])
        counts = padded_ends - padded_starts if counts_padding else ends - starts
        return _window_taps(
            starts,
            ends,
            length,
            sizes[dim],
            results.new_full([1], 1 if dim else divisor) if divisor else counts,
        )

    return _spread(grad, sizes, taps_of)


def maximum_gradient(dims: int, grad: Tensor, input: Tensor, *others: Any) -> Tensor:
    """The gradient of any max pooling. The last of `others` has the index of each maximum in its plane."""
    planes = grad.new_zeros(input.flatten(-dims).shape)
    return planes.scatter_add_(-1, others[-1].flatten(-dims), grad.flatten(-dims)).view(input.shape)
