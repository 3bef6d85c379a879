"""The typed Python function of each operator."""

# mypy: disable-error-code="no-any-return"
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _ops  # noqa: F401  (defines the operators)

Dims = int | Sequence[int] | None
_redux = torch.ops.redux


def _listed(dim: Dims) -> Any:
    # A schema's `int[1]` takes a bare int, but not a symbolic one.
    return [dim] if isinstance(dim, (int, torch.SymInt)) else dim


def _into(name: str, out: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if is_dynamo_compiling() and not out.is_contiguous():
        getattr(_redux, f"_{name}_into")(out, *args, **kwargs)
    else:
        getattr(_redux, name).out(*args, **kwargs, out=out)
    return out


def add(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`input + other`, broadcast and promoted as by `torch.add`, with one rounding."""
    if out is None:
        return _redux.add.default(input, other)
    return _into("add", out, input, other)


def bitwise_or_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The bitwise OR over `dim`, in the input's dtype."""
    if out is None:
        return _redux.bitwise_or_reduce.default(input, _listed(dim), keepdim)
    return _into("bitwise_or_reduce", out, input, _listed(dim), keepdim)


def bitwise_and_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The bitwise AND over `dim`, in the input's dtype; all ones if it is empty."""
    if out is None:
        return _redux.bitwise_and_reduce.default(input, _listed(dim), keepdim)
    return _into("bitwise_and_reduce", out, input, _listed(dim), keepdim)


def bitwise_xor_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The bitwise XOR over `dim`, in the input's dtype."""
    if out is None:
        return _redux.bitwise_xor_reduce.default(input, _listed(dim), keepdim)
    return _into("bitwise_xor_reduce", out, input, _listed(dim), keepdim)


def amax(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The maximum over `dim`. Any NaN gives NaN, and +0.0 is greater than -0.0."""
    if out is None:
        return _redux.amax.default(input, _listed(dim), keepdim)
    return _into("amax", out, input, _listed(dim), keepdim)


def amin(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The minimum over `dim`. Any NaN gives NaN, and -0.0 is less than +0.0."""
    if out is None:
        return _redux.amin.default(input, _listed(dim), keepdim)
    return _into("amin", out, input, _listed(dim), keepdim)


def any(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether any element over `dim` is nonzero."""
    if out is None:
        return _redux.any.default(input, _listed(dim), keepdim)
    return _into("any", out, input, _listed(dim), keepdim)


def all(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Whether every element over `dim` is nonzero."""
    if out is None:
        return _redux.all.default(input, _listed(dim), keepdim)
    return _into("all", out, input, _listed(dim), keepdim)


def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, in the fixed order. Integers widen to int64."""
    if out is None:
        return _redux.sum.default(input, _listed(dim), keepdim, dtype=dtype)
    return _into("sum", out, input, _listed(dim), keepdim, dtype=dtype)


def nansum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, in the fixed order, with NaN counted as +0.0."""
    if out is None:
        return _redux.nansum.default(input, _listed(dim), keepdim, dtype=dtype)
    return _into("nansum", out, input, _listed(dim), keepdim, dtype=dtype)


def prod(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The product over `dim`, in the fixed order. Integers widen to int64."""
    if out is None:
        return _redux.prod.default(input, _listed(dim), keepdim, dtype=dtype)
    return _into("prod", out, input, _listed(dim), keepdim, dtype=dtype)


def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The fixed-order sum over `dim`, divided by the count before it is rounded."""
    if out is None:
        return _redux.mean.default(input, _listed(dim), keepdim, dtype=dtype)
    return _into("mean", out, input, _listed(dim), keepdim, dtype=dtype)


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
    if out is None:
        return _redux.vector_norm.default(input, ord, _listed(dim), keepdim, dtype=dtype)
    return _into("vector_norm", out, input, ord, _listed(dim), keepdim, dtype=dtype)


def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The index of the first NaN over `dim`, else of the first greatest value."""
    if out is None:
        return _redux.argmax.default(input, dim, keepdim)
    return _into("argmax", out, input, dim, keepdim)


def argmin(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The index of the first NaN over `dim`, else of the first least value."""
    if out is None:
        return _redux.argmin.default(input, dim, keepdim)
    return _into("argmin", out, input, dim, keepdim)
