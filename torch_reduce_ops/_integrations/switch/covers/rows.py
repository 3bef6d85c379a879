"""torch's softmaxes, variances, norms and losses, from ours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor, replicated_beside

from .cover import Level, covers, namesakes, redux

_REDUCTIONS = "none", "mean", "sum"

namesakes("softmax.int log_softmax.int logsumexp rms_norm")
covers("cumsum")(lambda input, dim, dtype=None: redux.cumsum.default(input, dim, dtype=dtype))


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
    return (spread, redux.mean.default(input, dim, keepdim)) if with_mean else spread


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
    length = channels[0] // groups * math.prod(input.shape[2:])
    rows = input.to(widened(input.dtype)).reshape(input.shape[0], groups, length)
    result = redux.layer_norm.default(rows, [length], None, None, eps).view(input.shape)
    each_channel = channels[0], *[1] * (input.dim() - 2)
    result = result if weight is None else result * weight.view(each_channel)
    result = (result if bias is None else result + bias.view(each_channel)).to(input.dtype)
    is_channels_last = input.is_cpu and input.dim() > 3 and input.movedim(1, -1).is_contiguous()
    return result.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else result


@covers("cross_entropy_loss", Level.AUTOGRAD)
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Any:
    """torch composes the other cases from `log_softmax`, `nll_loss` and sums."""
    if weight is not None or smoothing or target.is_floating_point() or target.dim() != input.dim() - 1:
        return NotImplemented
    if is_dtensor(input) and not is_dtensor(target):  # As under torch's `loss_parallel`.
        target = replicated_beside(input, target)
    return redux.cross_entropy.default(
        input, target, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction]
    )


@covers("nll_loss_forward nll_loss2d_forward")
def _nll_loss(input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    dim, wide = min(input.dim() - 1, 1), widened(input.dtype)
    target = target.squeeze() if input.dim() == 1 else target
    fits = input.dim() in (1, 2, 4) and target.shape == (*input.shape[:dim], *input.shape[dim + 1 :])
    fits = fits and (
        weight is None or (weight.shape, weight.dtype) == (input.shape[dim : dim + 1], input.dtype)
    )
    if (
        not fits
        or target.dtype not in (torch.int64, torch.uint8)
        or not input.numel()
        or (reduction == 0 and dim)
    ):
        return NotImplemented
    ignored = target.long() == ignore_index
    classes = target.long().masked_fill(ignored, 0)
    losses = -input.gather(dim, classes.unsqueeze(dim)).squeeze(dim).to(wide)
    weights = torch.ones_like(losses) if weight is None else weight.to(wide).take(classes)
    total, count = (redux.sum.default(each.masked_fill(ignored, 0)) for each in (losses * weights, weights))
    return (total / count if reduction == 1 else total).to(input.dtype), count.to(input.dtype)
