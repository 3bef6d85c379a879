"""Covers the norms that stand around convolutions: batch, instance and weight norms.

In evaluation, a batch norm is elementwise, and has the same bits in any batch. In training it depends on its
batch by definition, and has the same bits on every run. torch's kernels do both, so they are kept, with
two exceptions: training on the CPU depends on the threads, and compiled code on its tuning. There the norm
is composed from our sums.

A *cover* stands in for one of torch's operators under `invariant`, to make its bits reproducible
(`_runtime/covers.py`). If it returns NotImplemented, torch's own kernel takes the call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.torch_private.compiler import is_compiling_here
from torch_reduce_ops._core.torch_private.eager import without_autocast
from torch_reduce_ops._runtime.covers import ABOVE_AUTOGRAD, FastPath, covers

from .planes import memory_format_of

aten = torch.ops.aten


def _keeps_torchs_kernel(input: Tensor, training: bool = True) -> bool:
    return (input.is_cuda or not training) and not is_compiling_here()


def _suits(input: Tensor, *vectors: Tensor | None) -> bool:
    """Whether torch takes these vectors, which have a number for each channel. It raises its error if not."""
    dtypes = input.dtype, widened(input.dtype)
    return (
        input.dim() >= 2
        and input.is_floating_point()
        and all(
            vector is None
            or (vector.shape == input.shape[1:2] and vector.dtype in dtypes and vector.device == input.device)
            for vector in vectors
        )
    )


def _for_each_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 2))


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _updated(running: Tensor, statistic: Tensor, momentum: float) -> Tensor:
    return (running.to(statistic.dtype) * (1 - momentum) + statistic * momentum).to(running.dtype)


def _write(targets: Sequence[Tensor | None], statistics: Sequence[Any]) -> None:
    for target, statistic in zip(targets, statistics, strict=True):
        if target is not None and target is not statistic:
            target.copy_(statistic)


@covers("_native_batch_norm_legit_functional")
def _composed(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """Returns the result, the two statistics that the backward pass needs, and the new running statistics.

    The first two statistics are the means and the reciprocal standard deviations.
    """
    lacks_statistics = not training and (running_mean is None or running_var is None)
    if lacks_statistics or not input.numel() or not _suits(input, weight, bias, running_mean, running_var):
        return NotImplemented
    wide, running = input.to(widened(input.dtype)), [running_mean, running_var]
    if training:
        variance, mean = torch.var_mean(wide, _other_dims(input), correction=0)
        count = input.numel() // input.shape[1]
        pairs = zip(running, (mean, variance * count / (count - 1)), strict=True)
        running = [old if old is None else _updated(old, new, momentum) for old, new in pairs]
    else:
        variance, mean = running_var.to(wide.dtype), running_mean.to(wide.dtype)
    inverse_deviation = (variance + eps).sqrt().reciprocal()
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    result = (wide - _for_each_channel(mean, input)) * _for_each_channel(scale, input)
    result = (result if bias is None else result + _for_each_channel(bias, input)).to(input.dtype)
    # On the CPU, torch returns the statistics only in training, and in the dtype of the vectors.
    dtype = next(tensor.dtype for tensor in (weight, bias, running_mean, input) if tensor is not None)
    saved = [
        statistic[: None if training else 0].to(dtype, copy=True) if input.is_cpu else statistic.clone()
        for statistic in (mean, inverse_deviation)
    ]
    return result.contiguous(memory_format=memory_format_of(input)), *saved, *running


@covers("native_batch_norm _native_batch_norm_legit", fast_path=FastPath("batch_norm"))
def _batch_norm(
    input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *options: float
) -> Any:
    """`mean` and `var` are the running statistics, which it updates. `options` are the momentum and eps."""
    if _keeps_torchs_kernel(input, training):
        # In evaluation, torch's kernel for inputs with gaps multiplies in another order than the two others.
        dense = input if training else input.contiguous(memory_format=memory_format_of(input))
        return (
            NotImplemented
            if dense is input
            else aten.native_batch_norm(dense, weight, bias, mean, var, False, *options)
        )
    results = _composed(input, weight, bias, mean, var, training, *options)
    if results is NotImplemented:
        return results
    _write((mean, var), results[3:])
    return results[:3]


@covers("_native_batch_norm_legit.no_stats")
def _without_running_statistics(input: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return _batch_norm(input, weight, bias, None, None, *options)


@covers("_native_batch_norm_legit_no_training")
def _in_evaluation(input: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, *options: float) -> Any:
    return _batch_norm(input, weight, bias, mean, var, False, *options)


@covers("cudnn_batch_norm", fast_path=FastPath("cudnn_batch_norm"))
def _cudnn_batch_norm(
    input: Tensor, weight: Tensor, bias: Any, mean: Any, var: Any, training: bool, *options: float
) -> Any:
    """cuDNN is the same on every run. But torch uses it only up to a batch size, so evaluation does not."""
    if training and _keeps_torchs_kernel(input):
        return NotImplemented
    results = aten.native_batch_norm(input, weight, bias, mean, var, training, *options)
    return *results, input.new_empty(0, dtype=torch.uint8)


@covers("cudnn_batch_norm_backward", fast_path=FastPath("original"))
def _cudnn_batch_norm_backward(input: Tensor, grad: Tensor, *others: Any) -> Any:
    if _keeps_torchs_kernel(input):
        return NotImplemented
    *vectors, eps, _workspace = others
    return aten.native_batch_norm_backward(grad, input, *vectors, True, eps, [True] * 3)


@covers("native_batch_norm_backward", fast_path=FastPath("batch_norm_backward"))
def _batch_norm_backward(
    grad: Tensor,
    input: Tensor,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    inverse_deviation: Any,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    """Returns the gradients of the input, the weight and the bias, with None for those not `wanted`."""
    is_valid = input.numel() and _suits(input, weight, running_mean, running_var)
    if (training and _keeps_torchs_kernel(input)) or not is_valid:
        return NotImplemented
    dtype, dims = widened(input.dtype), _other_dims(input)
    if not training:
        mean, inverse_deviation = running_mean, (running_var.to(dtype) + eps).sqrt().reciprocal()
    mean, inverse_deviation, grad = mean.to(dtype), inverse_deviation.to(dtype), grad.to(dtype)
    input_grad, sums = None, []
    if training or wanted[1] or wanted[2]:
        normalized = (input - _for_each_channel(mean, input)) * _for_each_channel(inverse_deviation, input)
        sums = [(grad * normalized).sum(dims), grad.sum(dims)]  # The weight's gradient, and the bias's.
    if wanted[0]:
        if training:  # The statistics depend on the input too.
            count = input.numel() // input.shape[1]
            slope, offset = (_for_each_channel(total / count, input) for total in sums)
            grad = grad - offset - normalized * slope
        scale = inverse_deviation if weight is None else inverse_deviation * weight
        input_grad = (grad * _for_each_channel(scale, input)).to(input.dtype)
        input_grad = input_grad.contiguous(memory_format=memory_format_of(input))
    vector_dtype = input.dtype if weight is None else weight.dtype
    return input_grad, *(sums[i].to(vector_dtype) if wanted[1 + i] else None for i in range(2))


@covers("instance_norm", ABOVE_AUTOGRAD)
def _instance_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    uses_input_statistics: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> Any:
    """Computes a group norm with one channel to a group. torch's own is a batch norm over the whole batch."""
    if not (
        uses_input_statistics and input.numel() and _suits(input, weight, bias, running_mean, running_var)
    ):
        return NotImplemented
    if (running_mean is None) != (running_var is None):
        return NotImplemented
    planes = input.contiguous().view(*input.shape[:2], 1, math.prod(input.shape[2:]))
    with without_autocast():
        if running_mean is not None:
            with torch.no_grad():
                variance, mean = torch.var_mean(planes.to(widened(input.dtype)), (2, 3))
                for running, statistics in ((running_mean, mean), (running_var, variance)):
                    running.copy_(_updated(running, statistics.mean(0), momentum))
        # Unlike `view`, this gives a tensor of its own, which the user may detach in place.
        return aten._unsafe_view(torch.ops.redux._group_norm.default(planes, weight, bias, eps), input.shape)


@covers("_weight_norm", ABOVE_AUTOGRAD)
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Any:
    """Composes it from a norm, in at least float32. torch's fused CPU kernel depends on the threads."""
    if direction.dtype != length.dtype or direction.dim() == 0:
        return NotImplemented
    wide = direction.contiguous().to(widened(direction.dtype))
    norms = torch.norm_except_dim(wide, 2, dim)
    lengths = length.reshape(norms.shape) if length.numel() == norms.numel() else length
    return (wide * (lengths / norms)).to(direction.dtype)
