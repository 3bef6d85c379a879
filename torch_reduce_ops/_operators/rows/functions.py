"""The public function of each row operator. Each checks its arguments' types, and calls its operator.

"The fixed order" is the one order in which every backend adds: a binary tree over each 8192 elements, and
then those totals from left to right (docs/order.md).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_reduce_ops._core.dims import Dims
from torch_reduce_ops._core.dtypes import BOOL, INTEGERS
from torch_reduce_ops._runtime.arguments import (
    as_dims,
    as_dtype,
    as_flag,
    as_int,
    as_ints,
    as_number,
    as_optional_tensor,
    as_tensor,
)
from torch_reduce_ops._runtime.functions import call_operator, public

from . import losses, norms, softmaxes, statistics  # noqa: F401  (these define the operators)


@public
def softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Returns the softmax along `dim`, with the same bits on every device and in any batch.

    It computes `exp(x - max) * (1 / sum)`, with the sum in the fixed order.

    Args:
        input: A tensor of any shape. It must be a float unless `dtype` is given.
        dim: The dim along which the result sums to 1.
        dtype: The result's dtype, to which the input is converted first. By default it is the input's.
        out: A tensor of the result's shape and dtype to write into.

    Returns:
        A tensor of the input's shape.

    Example:
        >>> redux.softmax(torch.tensor([[0.0, 0.0], [0.0, -torch.inf]]), 1)
        tensor([[0.5000, 0.5000],
                [1.0000, 0.0000]])
    """
    return call_operator("softmax", out, input, as_int("softmax", "dim", dim), as_dtype("softmax", dtype))


@public
def log_softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Returns the log of the softmax along `dim`, with the same bits on every device and in any batch.

    It computes `(x - max) - log(sum(exp(x - max)))`, with the sum in the fixed order.

    Args:
        input: A tensor of any shape. It must be a float unless `dtype` is given.
        dim: The dim along which the result's `exp` sums to 1.
        dtype: The result's dtype, to which the input is converted first. By default it is the input's.
        out: A tensor of the result's shape and dtype to write into.

    Returns:
        A tensor of the input's shape.

    Example:
        >>> redux.log_softmax(torch.zeros(2), 0)
        tensor([-0.6931, -0.6931])
    """
    name = "log_softmax"
    return call_operator(name, out, input, as_int(name, "dim", dim), as_dtype(name, dtype))


@public
def logsumexp(
    input: Tensor, dim: int | Sequence[int], keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Returns `log(sum(exp(x)))` over `dim`, without overflow.

    It computes `max + log(sum(exp(x - max)))`, with the sum in the fixed order.

    Args:
        input: A tensor of any shape. Integers and bools are converted to the default dtype.
        dim: The dim or dims to reduce.
        keepdim: Whether the reduced dims stay, in size 1.
        out: A tensor of the result's shape and dtype to write into.

    Returns:
        A float tensor of the input's shape without the reduced dims.

    Example:
        >>> redux.logsumexp(torch.tensor([1000.0, 1000.0]), 0)
        tensor(1000.6932)
    """
    name = "logsumexp"
    if isinstance(input, Tensor) and input.dtype in BOOL + INTEGERS:
        input = input.to(torch.get_default_dtype())
    return call_operator(name, out, input, as_ints(name, "dim", dim), as_flag(name, "keepdim", keepdim))


@public
def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns the cross-entropy loss of logits against class indices: minus the `log_softmax` at each target.

    It allocates nothing of the logits' size.

    Args:
        input: Logits of shape `(classes,)`, `(batch, classes)` or `(batch, classes, ...)`.
        target: int64 or uint8 class indices, in the input's shape without its dim of classes.
        ignore_index: A target whose loss is 0, and which does not count for the mean.
        reduction: `"none"`, `"sum"` or `"mean"`. The losses are summed in the fixed order.
        dtype: The result's dtype, to which the input is converted first. By default it is the input's.

    Returns:
        The losses in the target's shape for `"none"`, and otherwise a 0-d tensor.

    Raises:
        IndexError: If a target is out of range on the CPU. On a GPU, a device-side assertion fails instead.

    Example:
        >>> redux.cross_entropy(torch.zeros(2, 4), torch.tensor([3, -100]), reduction="none")
        tensor([1.3863, 0.0000])
    """
    name = "cross_entropy"
    if not isinstance(reduction, str):
        raise TypeError(f"redux::{name}: reduction must be 'none', 'sum' or 'mean', but got {reduction!r}")
    options = {"ignore_index": as_int(name, "ignore_index", ignore_index), "dtype": as_dtype(name, dtype)}
    return call_operator(name, None, input, as_tensor(name, "target", target), reduction=reduction, **options)


def _var_or_std(
    name: str, input: Tensor, dim: Dims, correction: float | None, keepdim: bool, out: Tensor | None
) -> Tensor:
    if isinstance(dim, bool):  # torch would take it for `unbiased`.
        raise TypeError(
            f"redux::{name}: dim must be an int, ints or None; for unbiased={dim}, pass correction"
        )
    correction = as_number(name, "correction", 1 if correction is None else correction)
    dims, keepdim = as_dims(name, dim), as_flag(name, "keepdim", keepdim)
    return call_operator(name, out, input, dims, correction=correction, keepdim=keepdim)


@public
def var(
    input: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = 1,
    keepdim: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the variance over `dim`.

    It sums the `n` squares around the mean in the fixed order, and divides by `n - correction`.

    Args:
        input: A float tensor of any shape.
        dim: The dim or dims to reduce. By default all are.
        correction: 1 or None for the sample variance, and 0 for the population's.
        keepdim: Whether the reduced dims stay, in size 1.
        out: A tensor of the result's shape and dtype to write into.

    Returns:
        A tensor of the input's dtype, and of its shape without the reduced dims.

    Example:
        >>> redux.var(torch.tensor([[1.0, 3.0], [5.0, 5.0]]), 1)
        tensor([2., 0.])
    """
    return _var_or_std("var", input, dim, correction, keepdim, out)


@public
def std(
    input: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = 1,
    keepdim: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the standard deviation over `dim`: the root of `var`, before that is rounded to its dtype.

    Args:
        input: A float tensor of any shape.
        dim: The dim or dims to reduce. By default all are.
        correction: 1 or None for a sample's standard deviation, and 0 for the population's.
        keepdim: Whether the reduced dims stay, in size 1.
        out: A tensor of the result's shape and dtype to write into.

    Returns:
        A tensor of the input's dtype, and of its shape without the reduced dims.

    Example:
        >>> redux.std(torch.tensor([1.0, 5.0]), correction=0)
        tensor(2.)
    """
    return _var_or_std("std", input, dim, correction, keepdim, out)


@public
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Returns the input divided by its root mean square over the last dims, times `weight`.

    It computes `(x * r) * weight`, where `r = 1 / sqrt(mean(x * x) + eps)` and the sum is in the fixed order.

    Args:
        input: A float tensor of shape `(..., *normalized_shape)`.
        normalized_shape: The sizes of the last dims, over which the mean is taken.
        weight: A float tensor of shape `normalized_shape`.
        eps: By default the machine epsilon of float32, or of float64 for such an input.

    Returns:
        A tensor of the input's shape and dtype.

    Example:
        >>> redux.rms_norm(torch.tensor([[3.0, -3.0]]), 2, torch.tensor([1.0, 2.0]), eps=0.0)
        tensor([[ 1., -2.]])
    """
    name = "rms_norm"
    shape = as_ints(name, "normalized_shape", normalized_shape)
    eps = None if eps is None else as_number(name, "eps", eps)
    return call_operator(name, None, input, shape, as_optional_tensor(name, "weight", weight), eps)


@public
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Returns the input normalized to mean 0 and variance 1 over the last dims, times `weight`, plus `bias`.

    It computes `((x - mean) * r) * weight + bias`, where `r = 1 / sqrt(var + eps)` and the sums are in the
    fixed order.

    Args:
        input: A float tensor of shape `(..., *normalized_shape)`.
        normalized_shape: The sizes of the last dims, over which the mean and the variance are taken.
        weight: A float tensor of shape `normalized_shape`. It may be float64 only if the input is.
        bias: Another such tensor.
        eps: What is added to the variance.

    Returns:
        A tensor of the input's shape and dtype.

    Example:
        >>> redux.layer_norm(torch.tensor([[1.0, 5.0]]), 2, eps=0.0)
        tensor([[-1.,  1.]])
    """
    name = "layer_norm"
    shape = as_ints(name, "normalized_shape", normalized_shape)
    weight, bias = as_optional_tensor(name, "weight", weight), as_optional_tensor(name, "bias", bias)
    return call_operator(name, None, input, shape, weight, bias, as_number(name, "eps", eps))
