"""Computes torch's losses and their gradients from our operators, under `invariant`.

Each decorated function is a cover: it replaces the torch operators that its decorator names, and returns
NotImplemented for a call that it does not take. ABOVE_AUTOGRAD makes autograd record our operators in place
of torch's, and a FastPath names a C++ function that takes the usual calls. 16-bit losses are computed in
float32, and rounded only at the end.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor, replicated_like
from torch_reduce_ops._runtime.cover_utils import will_be_saved
from torch_reduce_ops._runtime.covers import ABOVE_AUTOGRAD, FastPath, Function, covers, wraps_kernel

redux = torch.ops.redux

_REDUCTION_NAMES = "none", "mean", "sum"  # The `reduction` of torch's operators is an index into this.
_NONE, _MEAN = _REDUCTION_NAMES.index("none"), _REDUCTION_NAMES.index("mean")


def _widen_float16(tensor: Tensor | None) -> Tensor | None:
    return tensor.float() if tensor is not None and tensor.dtype == torch.float16 else tensor


@covers("cross_entropy_loss", ABOVE_AUTOGRAD, fast_path=FastPath("cross_entropy"))
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Any:
    """Runs our fused operator for class indices with no weights and no smoothing.

    torch composes the other cases from `log_softmax`, `nll_loss` and sums, which are covered. Some of those
    sums would overflow float16 before they are divided, so such calls are made in float32.
    """
    has_probabilities = target.is_floating_point()
    sums_before_it_divides = smoothing or (has_probabilities and reduction == _MEAN)
    if input.dtype == torch.float16 and sums_before_it_divides:
        dtype = torch.promote_types(input.dtype, target.dtype) if has_probabilities else input.dtype
        wide = map(_widen_float16, (input, target, weight))
        return torch.ops.aten.cross_entropy_loss(*wide, reduction, ignore_index, smoothing).to(dtype)
    if weight is not None or smoothing or has_probabilities or target.dim() != input.dim() - 1:
        return NotImplemented
    if is_dtensor(input) and not is_dtensor(target):  # As under torch's `loss_parallel`.
        target = replicated_like(input, target)
    # torch saves only the `log_softmax`, so users may edit the logits in place. Our operator saves them.
    if will_be_saved(input):
        input, target = input.clone(), target.contiguous()
    return redux.cross_entropy.default(
        input, target, ignore_index=ignore_index, reduction=_REDUCTION_NAMES[reduction]
    )


def _read_targets(
    target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns whether each target is ignored, its class, and its weight. Both are 0 for an ignored one."""
    target = target.long()
    ignored = target == ignore_index
    classes = target.masked_fill(ignored, 0)
    weights = (
        (~ignored).to(dtype) if weight is None else weight.to(dtype).take(classes).masked_fill(ignored, 0)
    )
    return ignored, classes, weights


@covers("nll_loss_forward nll_loss2d_forward")
def _nll_loss(input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    """Returns the weighted sum or mean of the losses, and the sum of their weights."""
    class_dim = min(input.dim() - 1, 1)
    target = target.squeeze() if input.dim() == 1 else target
    is_valid = (
        input.dim() in (1, 2, 4)
        and target.shape == (*input.shape[:class_dim], *input.shape[class_dim + 1 :])
        and target.dtype in (torch.int64, torch.uint8)
        and (weight is None or (weight.shape == (input.shape[class_dim],) and weight.dtype == input.dtype))
    )
    if not is_valid or not input.numel() or (reduction == _NONE and input.dim() > 1):
        return NotImplemented
    wide_dtype = widened(input.dtype)
    ignored, classes, weights = _read_targets(target, weight, ignore_index, wide_dtype)
    losses = -input.gather(class_dim, classes.unsqueeze(class_dim)).squeeze(class_dim).to(wide_dtype)
    total = redux.sum.default((losses * weights).masked_fill(ignored, 0))
    total_weight = redux.sum.default(weights)
    loss = total / total_weight if reduction == _MEAN else total
    return loss.to(input.dtype), total_weight.to(input.dtype)


@wraps_kernel("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    original_kernel: Function,
    grad: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
    **out: Tensor,
) -> Any:
    """Divides the gradient of a mean in float32, where float16 cannot hold the total weight."""
    if total_weight.dtype == torch.float16 and reduction == _MEAN:
        _, _, weights = _read_targets(target, weight, ignore_index, torch.float32)
        overflowed = total_weight.isinf()
        grad = torch.where(overflowed, (grad.float() / redux.sum.default(weights)).to(grad.dtype), grad)
        total_weight = total_weight.masked_fill(overflowed, 1)
    return original_kernel(grad, input, target, weight, reduction, ignore_index, total_weight, **out)


def _loss_gradient(slope: Tensor, grad: Tensor, reduction: int, dtype: torch.dtype) -> Tensor:
    """Returns the input's gradient, from the `slope` of each element's own loss."""
    return (slope * grad / slope.numel() if reduction == _MEAN else slope * grad).to(dtype)


@covers("huber_loss_backward")
def _huber_loss_backward(grad: Tensor, input: Tensor, target: Tensor, reduction: int, delta: float) -> Any:
    difference = input.to(widened(input.dtype)) - target
    return _loss_gradient(difference.clamp(-delta, delta), grad, reduction, input.dtype)


@covers("smooth_l1_loss_backward")
def _smooth_l1_loss_backward(grad: Tensor, input: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    difference = input.to(widened(input.dtype)) - target
    slope = (difference / beta).clamp(-1, 1) if beta else difference.sign()
    return _loss_gradient(slope, grad, reduction, input.dtype)
