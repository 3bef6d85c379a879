"""The typed Python function of each reduction."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._core.dims import Dims
from torch_reduce_ops._runtime.arguments import as_dim, as_dims, as_dtype, as_flag, as_number
from torch_reduce_ops._runtime.functions import call_operator, public

from . import rules  # noqa: F401  (defines the operators)


def _reduce(name: str, input: Tensor, dim: Dims, keepdim: bool, out: Tensor | None) -> Tensor:
    return call_operator(name, out, input, as_dims(name, dim), as_flag(name, "keepdim", keepdim))


def _reduce_as(
    name: str, input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None, out: Tensor | None
) -> Tensor:
    keepdim = as_flag(name, "keepdim", keepdim)
    return call_operator(name, out, input, as_dims(name, dim), keepdim, dtype=as_dtype(name, dtype))


@public
def bitwise_or_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The bitwise OR over `dim`, in the input's dtype."""
    return _reduce("bitwise_or_reduce", input, dim, keepdim, out)


@public
def bitwise_and_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The bitwise AND over `dim`, in the input's dtype; all ones if it is empty."""
    return _reduce("bitwise_and_reduce", input, dim, keepdim, out)


@public
def bitwise_xor_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The bitwise XOR over `dim`, in the input's dtype."""
    return _reduce("bitwise_xor_reduce", input, dim, keepdim, out)


@public
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The maximum over `dim`. Any NaN gives NaN, and +0.0 is greater than -0.0."""
    return _reduce("amax", input, dim, keepdim, out)


@public
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The minimum over `dim`. Any NaN gives NaN, and -0.0 is less than +0.0."""
    return _reduce("amin", input, dim, keepdim, out)


@public
def any(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether any element over `dim` is nonzero."""
    return _reduce("any", input, dim, keepdim, out)


@public
def all(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether every element over `dim` is nonzero."""
    return _reduce("all", input, dim, keepdim, out)


@public
def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, in the fixed order. Integers widen to int64."""
    return _reduce_as("sum", input, dim, keepdim, dtype, out)


@public
def nansum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, in the fixed order, with NaN counted as +0.0."""
    return _reduce_as("nansum", input, dim, keepdim, dtype, out)


@public
def prod(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The product over `dim`, in the fixed order. Integers widen to int64."""
    return _reduce_as("prod", input, dim, keepdim, dtype, out)


@public
def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The fixed-order sum over `dim`, divided by the count before it is rounded."""
    return _reduce_as("mean", input, dim, keepdim, dtype, out)


@public
def vector_norm(
    input: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The 1-, 2- or inf-norm over `dim`, in the fixed order."""
    name = "vector_norm"
    options = (
        as_number(name, "ord", ord, "1, 2 or inf"),
        as_dims(name, dim),
        as_flag(name, "keepdim", keepdim),
    )
    return call_operator(name, out, input, *options, dtype=as_dtype(name, dtype))


@public
def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The index of the first NaN over `dim`, else of the first greatest value."""
    return call_operator("argmax", out, input, as_dim("argmax", dim), as_flag("argmax", "keepdim", keepdim))


@public
def argmin(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The index of the first NaN over `dim`, else of the first least value."""
    return call_operator("argmin", out, input, as_dim("argmin", dim), as_flag("argmin", "keepdim", keepdim))
