"""The typed Python function of each row operator."""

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
    """`exp(x - max) * (1 / sum)` along `dim`, with the sum in the fixed order."""
    return call_operator("softmax", out, input, as_int("softmax", "dim", dim), as_dtype("softmax", dtype))


@public
def log_softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`(x - max) - log(sum)` along `dim`, with the sum in the fixed order."""
    name = "log_softmax"
    return call_operator(name, out, input, as_int(name, "dim", dim), as_dtype(name, dtype))


@public
def logsumexp(
    input: Tensor, dim: int | Sequence[int], keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`max + log(sum(exp(x - max)))` over `dim`. Integers are converted to the default dtype."""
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
    """Minus the `log_softmax` at each class index. It allocates nothing of the logits' size."""
    name = "cross_entropy"
    if not isinstance(reduction, str):
        raise TypeError(f"redux::{name}: reduction must be 'none', 'sum' or 'mean', but got {reduction!r}")
    options = {"ignore_index": as_int(name, "ignore_index", ignore_index), "dtype": as_dtype(name, dtype)}
    return call_operator(name, None, input, as_tensor(name, "target", target), reduction=reduction, **options)


def _spread(
    name: str, input: Tensor, dim: Dims, correction: float | None, keepdim: bool, out: Tensor | None
) -> Tensor:
    if isinstance(dim, bool):  # torch would take it for `unbiased`.
        raise TypeError(
            f"redux::{name}: dim must be an int, ints or None; for unbiased={dim}, pass correction"
        )
    correction = as_number(name, "correction", 1 if correction is None else correction)
    return call_operator(
        name, out, input, as_dims(name, dim), correction=correction, keepdim=as_flag(name, "keepdim", keepdim)
    )


@public
def var(
    input: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = 1,
    keepdim: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The squares around the mean, summed in the fixed order and divided by `n - correction`."""
    return _spread("var", input, dim, correction, keepdim, out)


@public
def std(
    input: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = 1,
    keepdim: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The root of the unrounded `var`."""
    return _spread("std", input, dim, correction, keepdim, out)


@public
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`(x * r) * weight` over the last dims, where `r = 1 / sqrt(mean(x * x) + eps)`."""
    name = "rms_norm"
    shape, eps = (
        as_ints(name, "normalized_shape", normalized_shape),
        None if eps is None else as_number(name, "eps", eps),
    )
    return call_operator(name, None, input, shape, as_optional_tensor(name, "weight", weight), eps)


@public
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`((x - mean) * r) * weight + bias` over the last dims, where `r = 1 / sqrt(var + eps)`."""
    name = "layer_norm"
    shape, parameters = (
        as_ints(name, "normalized_shape", normalized_shape),
        (as_optional_tensor(name, "weight", weight), as_optional_tensor(name, "bias", bias)),
    )
    return call_operator(name, None, input, shape, *parameters, as_number(name, "eps", eps))
