"""Computes torch's softmaxes, variances, and layer, RMS and group norms from ours.

These functions are covers: under `invariant`, each replaces the torch operators that it is registered for,
and returns NotImplemented for a call that it does not take. ABOVE_AUTOGRAD makes autograd record our
operators in place of torch's, and a FastPath names a C++ function that takes the usual calls.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import HALVES, widened
from torch_reduce_ops._runtime.cover_utils import will_be_saved
from torch_reduce_ops._runtime.covers import ABOVE_AUTOGRAD, FastPath, add_covers, covers, redirect

from ..problem import Formula
from ..softmaxes import softmax_gradient

redux = torch.ops.redux


def _softmax(name: str, input: Tensor, dim: int, half_to_float: bool) -> Any:
    return getattr(redux, name).default(input, dim, torch.float32 if half_to_float else None)


for _name in ("softmax", "log_softmax"):
    redirect(f"{_name}.int", _name, ABOVE_AUTOGRAD)
    add_covers(f"_{_name}", ABOVE_AUTOGRAD, compute=partial(_softmax, _name))
    add_covers(f"_{_name}_backward_data", compute=partial(softmax_gradient, Formula[_name.upper()]))


@covers("_safe_softmax", ABOVE_AUTOGRAD)
def _safe_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """Returns a softmax that has zeros, and not NaNs, in a row whose elements are all -inf."""
    is_masked = (input == -torch.inf).all(dim, keepdim=True)
    return redux.softmax.default(input.masked_fill(is_masked, 0), dim, dtype).masked_fill(is_masked, 0)


@covers("logsumexp", ABOVE_AUTOGRAD, with_integers=True, fast_path=FastPath("redirect", "redux::logsumexp"))
def _logsumexp(input: Tensor, dim: Sequence[int], keepdim: bool = False) -> Any:
    floats = input if input.is_floating_point() else input.to(torch.get_default_dtype())
    return redux.logsumexp.default(floats, dim, keepdim)


def _var_or_std(
    name: str, input: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    correction = 1.0 if correction is None else correction
    return getattr(redux, name).default(input, dim, correction=correction, keepdim=keepdim)


def _with_mean(
    name: str, input: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    """Returns the variance or the standard deviation, and then the mean."""
    deviation = _var_or_std(name, input, dim, correction=correction, keepdim=keepdim)
    # A float32 sum of a long row would lose the digits of a large mean that deviations are measured against.
    dtype = torch.float64 if input.dtype == torch.float32 else None
    return deviation, redux.mean.default(input, dim, keepdim, dtype=dtype).to(input.dtype)


for _name in ("var", "std"):
    add_covers(f"{_name}.correction", ABOVE_AUTOGRAD, compute=partial(_var_or_std, _name))
    add_covers(f"{_name}_mean.correction", ABOVE_AUTOGRAD, compute=partial(_with_mean, _name))


@covers("rms_norm", ABOVE_AUTOGRAD, fast_path=FastPath("redirect_rms_norm", "redux::rms_norm"))
def _rms_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    """Copies the input where torch would save a copy of it for the backward.

    torch's fused kernel saves a contiguous copy, and its composed form saves 16-bit floats as float32.
    """
    torch_fuses = input.is_cuda and (weight is None or weight.dtype == input.dtype)
    torch_copies = not input.is_contiguous() if torch_fuses else input.dtype in HALVES
    if torch_copies and will_be_saved(input, weight):
        input = input.clone(memory_format=torch.contiguous_format)
    return redux.rms_norm.default(input, shape, weight, eps)


@covers("layer_norm", ABOVE_AUTOGRAD)
def _layer_norm(
    input: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Any:
    return redux.layer_norm.default(input, shape, weight, bias, eps)


@covers("native_layer_norm", ABOVE_AUTOGRAD)
def _native_layer_norm(input: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    """Returns the result, and each row's mean and reciprocal standard deviation in torch's dtype."""
    result = _layer_norm(input, shape, weight, bias, eps)
    wide = input.detach().to(widened(input.dtype))
    var, mean = _with_mean("var", wide, list(range(-len(shape), 0)), correction=0.0, keepdim=True)
    has_one_dtype = all(tensor is None or tensor.dtype == input.dtype for tensor in (weight, bias))
    dtype = input.dtype if input.is_cpu and has_one_dtype else wide.dtype
    return result, mean.to(dtype), (var + eps).rsqrt().to(dtype)


@covers("group_norm", ABOVE_AUTOGRAD)
def _group_norm(
    input: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, _cudnn: bool = True
) -> Any:
    """Normalizes a view of shape (batch, groups, channels of a group, pixels), and keeps torch's layout."""
    if input.dim() < 2 or groups < 1:
        return NotImplemented
    batch, channels, *image = input.shape
    has_valid_parameters = all(tensor is None or tensor.shape == (channels,) for tensor in (weight, bias))
    if channels % groups or not has_valid_parameters:
        return NotImplemented
    by_group = input.contiguous().view(batch, groups, channels // groups, math.prod(image))
    # Unlike `view`, this gives a tensor of its own, which the user may detach in place.
    result = torch.ops.aten._unsafe_view(redux._group_norm.default(by_group, weight, bias, eps), input.shape)
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.dim())
    if input.is_cpu and channels_last and not input.is_contiguous() and input.stride(1) < input.stride(-1):
        return result.contiguous(memory_format=channels_last)
    return result
