"""The typed Python function of each operator."""

# mypy: disable-error-code="no-any-return"
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _ops  # noqa: F401  (defines the operators)
from ._arguments import as_dim, as_dims, as_dtype, as_flag, as_number, as_tensor, numpy_names

Dims = int | Sequence[int] | None
_redux = torch.ops.redux


def _call(name: str, out: Tensor | None, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    as_tensor(name, "input", input)
    if out is None:
        return getattr(_redux, name).default(input, *args, **kwargs)
    as_tensor(name, "out", out)
    if is_dynamo_compiling():
        getattr(_redux, f"_{name}_into")(out, input, *args, **kwargs)
    else:
        getattr(_redux, name).out(input, *args, **kwargs, out=out)
    return out


def _reduce(name: str, input: Tensor, dim: Dims, keepdim: bool, out: Tensor | None) -> Tensor:
    return _call(name, out, input, as_dims(name, dim), as_flag(name, "keepdim", keepdim))


def _reduce_as(
    name: str, input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None, out: Tensor | None
) -> Tensor:
    keepdim = as_flag(name, "keepdim", keepdim)
    return _call(name, out, input, as_dims(name, dim), keepdim, dtype=as_dtype(name, dtype))


@numpy_names
def add(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`input + other`, broadcast and promoted as by `torch.add`, with one rounding."""
    return _call("add", out, input, as_tensor("add", "other", other))


@numpy_names
def bitwise_or_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The bitwise OR over `dim`, in the input's dtype."""
    return _reduce("bitwise_or_reduce", input, dim, keepdim, out)


@numpy_names
def bitwise_and_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The bitwise AND over `dim`, in the input's dtype; all ones if it is empty."""
    return _reduce("bitwise_and_reduce", input, dim, keepdim, out)


@numpy_names
def bitwise_xor_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The bitwise XOR over `dim`, in the input's dtype."""
    return _reduce("bitwise_xor_reduce", input, dim, keepdim, out)


@numpy_names
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The maximum over `dim`. Any NaN gives NaN, and +0.0 is greater than -0.0."""
    return _reduce("amax", input, dim, keepdim, out)


@numpy_names
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The minimum over `dim`. Any NaN gives NaN, and -0.0 is less than +0.0."""
    return _reduce("amin", input, dim, keepdim, out)


@numpy_names
def any(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether any element over `dim` is nonzero."""
    return _reduce("any", input, dim, keepdim, out)


@numpy_names
def all(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether every element over `dim` is nonzero."""
    return _reduce("all", input, dim, keepdim, out)


@numpy_names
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


@numpy_names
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


@numpy_names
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


@numpy_names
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


@numpy_names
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
    return _call(name, out, input, *options, dtype=as_dtype(name, dtype))


@numpy_names
def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The index of the first NaN over `dim`, else of the first greatest value."""
    return _call("argmax", out, input, as_dim("argmax", dim), as_flag("argmax", "keepdim", keepdim))


@numpy_names
def argmin(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The index of the first NaN over `dim`, else of the first least value."""
    return _call("argmin", out, input, as_dim("argmin", dim), as_flag("argmin", "keepdim", keepdim))
