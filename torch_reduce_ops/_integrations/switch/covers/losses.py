"""torch's losses and their gradients, from our operators. 16-bit ones are rounded only at the end."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor, replicated_beside

from ..dispatcher import Function
from .cover import Level, covers, redux, steers, will_be_saved

_REDUCTIONS = "none", "mean", "sum"
_MEAN = _REDUCTIONS.index("mean")


@covers("cross_entropy_loss", Level.AUTOGRAD)
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Any:
    """torch composes the other cases from `log_softmax`, `nll_loss` and sums."""
    has_probabilities = target.is_floating_point()
    sums_before_it_divides = smoothing or (has_probabilities and reduction == _MEAN)
    if input.dtype == torch.float16 and sums_before_it_divides:
        dtype = torch.promote_types(input.dtype, target.dtype) if has_probabilities else input.dtype
        wide = [
            each.float() if each is not None and each.dtype == torch.float16 else each
            for each in (input, target, weight)
        ]
        return torch.ops.aten.cross_entropy_loss(*wide, reduction, ignore_index, smoothing).to(dtype)
    if weight is not None or smoothing or has_probabilities or target.dim() != input.dim() - 1:
        return NotImplemented
    if is_dtensor(input) and not is_dtensor(target):  # As under torch's `loss_parallel`.
        target = replicated_beside(input, target)
    if will_be_saved(input):  # torch saves the `log_softmax`, and not the logits.
        input, target = input.clone(), target.contiguous()
    return redux.cross_entropy.default(
        input, target, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction]
    )


def _weights(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """Each target's weight, and 0 for one that is ignored."""
    ignored = target.long() == ignore_index
    if weight is None:
        return (~ignored).to(dtype)
    return weight.to(dtype).take(target.long().masked_fill(ignored, 0)).masked_fill(ignored, 0)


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
    ignored, weights = target.long() == ignore_index, _weights(target, weight, ignore_index, wide)
    losses = -input.gather(dim, target.long().masked_fill(ignored, 0).unsqueeze(dim)).squeeze(dim).to(wide)
    total, count = redux.sum.default((losses * weights).masked_fill(ignored, 0)), redux.sum.default(weights)
    return (total / count if reduction == _MEAN else total).to(input.dtype), count.to(input.dtype)


@steers("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    torchs: Function,
    grad: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    count: Tensor,
    **out: Tensor,
) -> Any:
    """Where float16 cannot hold the count that divides a mean, the gradient is divided here instead."""
    if count.dtype == torch.float16 and reduction == _MEAN:
        exact = redux.sum.default(_weights(target, weight, ignore_index, torch.float32))
        grad = torch.where(count.isinf(), (grad.float() / exact).to(grad.dtype), grad)
        count = count.masked_fill(count.isinf(), 1)
    return torchs(grad, input, target, weight, reduction, ignore_index, count, **out)


def _gradient_of_a_loss(slope: Tensor, grad: Tensor, reduction: int, dtype: torch.dtype) -> Tensor:
    return (slope * grad / slope.numel() if reduction == _MEAN else slope * grad).to(dtype)


def _difference(input: Tensor, target: Tensor) -> Tensor:
    return input.to(widened(input.dtype)) - target


@covers("huber_loss_backward")
def _huber_loss_backward(grad: Tensor, input: Tensor, target: Tensor, reduction: int, delta: float) -> Any:
    return _gradient_of_a_loss(_difference(input, target).clamp(-delta, delta), grad, reduction, input.dtype)


@covers("smooth_l1_loss_backward")
def _smooth_l1_loss_backward(grad: Tensor, input: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    difference = _difference(input, target)
    slope = (difference / beta).clamp(-1, 1) if beta else difference.sign()
    return _gradient_of_a_loss(slope, grad, reduction, input.dtype)
