"""torch's softmaxes, variances and norms, from ours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import HALVES, widened

from .cover import Level, covers, namesakes, redux, will_be_saved

namesakes("softmax.int log_softmax.int")


@covers("logsumexp", Level.AUTOGRAD, namesake="redux::logsumexp", takes_integers=True)
def _logsumexp(input: Tensor, dim: Sequence[int], keepdim: bool = False) -> Any:
    return redux.logsumexp.default(
        input if input.is_floating_point() else input.to(torch.get_default_dtype()), dim, keepdim
    )


@covers("rms_norm", Level.AUTOGRAD, namesake="redux::rms_norm")
def _rms_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    has_fused_kernel = input.is_cuda and (weight is None or weight.dtype == input.dtype)
    torch_copies = not input.is_contiguous() if has_fused_kernel else input.dtype in HALVES
    if torch_copies and will_be_saved(input, weight):
        input = input.clone(memory_format=torch.contiguous_format)
    return redux.rms_norm.default(input, shape, weight, eps)


def _softmax(name: str, input: Tensor, dim: int, half_to_float: bool) -> Any:
    return getattr(redux, name).default(input, dim, torch.float32 if half_to_float else None)


def _softmax_backward(formula: str, grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Any:
    options = formula, [dim], result.dtype, 0.0, 0, dtype, False
    return redux._row_backward.default(result, grad, None, None, None, *options)[0]


for _name in ("softmax", "log_softmax"):
    covers(f"_{_name}", Level.AUTOGRAD)(partial(_softmax, _name))
    covers(f"_{_name}_backward_data")(partial(_softmax_backward, _name.upper()))


@covers("_safe_softmax", Level.AUTOGRAD)
def _safe_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    blind = (input == -torch.inf).all(dim, keepdim=True)
    return redux.softmax.default(input.masked_fill(blind, 0), dim, dtype).masked_fill(blind, 0)


def _spread(
    name: str,
    with_mean: bool,
    input: Tensor,
    dim: Any = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
) -> Any:
    correction = 1.0 if correction is None else correction
    spread = getattr(redux, name).default(input, dim, correction=correction, keepdim=keepdim)
    if not with_mean:
        return spread
    # A float32 sum of a long row would lose the digits of a large mean that the spread is measured against.
    dtype = torch.float64 if input.dtype == torch.float32 else None
    return spread, redux.mean.default(input, dim, keepdim, dtype=dtype).to(input.dtype)


for _name in ("var", "std"):
    covers(f"{_name}.correction", Level.AUTOGRAD)(partial(_spread, _name, False))
    covers(f"{_name}_mean.correction", Level.AUTOGRAD)(partial(_spread, _name, True))


@covers("layer_norm", Level.AUTOGRAD)
def _layer_norm(input: Tensor, shape: Sequence[int], *rest: Any) -> Any:
    return redux.layer_norm.default(input, shape, *rest[:3])


@covers("native_layer_norm", Level.AUTOGRAD)
def _native_layer_norm(input: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    result, wide = _layer_norm(input, shape, weight, bias, eps), input.detach().to(widened(input.dtype))
    var, mean = _spread("var", True, wide, [*range(-len(shape), 0)], correction=0.0, keepdim=True)
    same = input.is_cpu and all(each is None or each.dtype == input.dtype for each in (weight, bias))
    return result, *(each.to(input.dtype if same else each.dtype) for each in (mean, (var + eps).rsqrt()))


@covers("group_norm", Level.AUTOGRAD)
def _group_norm(
    input: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    channels = input.shape[1:2]
    if (
        not channels
        or groups < 1
        or channels[0] % groups
        or any(x is not None and x.shape != channels for x in (weight, bias))
    ):
        return NotImplemented
    by_group = input.contiguous().view(
        input.shape[0], groups, channels[0] // groups, math.prod(input.shape[2:])
    )
    # Unlike `view`, this gives a tensor of its own, which a program may detach in place.
    result = torch.ops.aten._unsafe_view(redux._group_norm.default(by_group, weight, bias, eps), input.shape)
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.dim())
    if input.is_cpu and channels_last and not input.is_contiguous() and input.stride(1) < input.stride(-1):
        return result.contiguous(memory_format=channels_last)
    return result
