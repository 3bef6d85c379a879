"""A reduction's arguments in one form, whichever of the four schemas they came by."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ._reductions import Reduction, Result


class Options(NamedTuple):
    dim: Any = None  # An int for argmax and argmin, else a list; or None.
    keepdim: bool = False
    dtype: torch.dtype | None = None
    ord: float = 2


def schema_parameters(reduction: Reduction) -> tuple[list[str], list[str]]:
    """The positional parameters, and the keyword-only ones."""
    dim = "int? dim=None" if reduction.result is Result.INDEX else "int[1]? dim=None"
    positional = ["Tensor self", *(["float ord=2"] if reduction.takes_ord else []), dim, "bool keepdim=False"]
    return positional, ["ScalarType? dtype=None"] if reduction.takes_dtype else []


def schema_options(reduction: Reduction, options: Options) -> list[Any]:
    """The operator's arguments after `self`."""
    ord, dtype = [float(options.ord)] * reduction.takes_ord, [options.dtype] * reduction.takes_dtype
    return [*ord, options.dim, options.keepdim, *dtype]


def with_schema(reduction: Reduction, body: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the operator's arguments that calls `body(name, input, *options, out)`."""
    name = reduction.name

    def plain(
        input: torch.Tensor,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        out: torch.Tensor | None = None,
    ) -> Any:
        return body(name, input, dim, keepdim, dtype, 2, out)

    def with_ord(
        input: torch.Tensor,
        ord: float = 2,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        out: torch.Tensor | None = None,
    ) -> Any:
        return body(name, input, dim, keepdim, dtype, ord, out)

    return with_ord if reduction.takes_ord else plain


def parse_options(reduction: Reduction, *args: Any, **kwargs: Any) -> Options:
    """From the operator's arguments after `self`."""
    options: Options = with_schema(reduction, lambda *all: Options(*all[2:6]))(None, *args, **kwargs)
    return options


def call(
    reduction: Reduction, input: torch.Tensor, options: Options, out: torch.Tensor | None = None
) -> torch.Tensor:
    operator = getattr(torch.ops.redux, reduction.name)
    ord = (options.ord,) if reduction.takes_ord else ()
    args = input, *ord, options.dim, options.keepdim
    keywords = {"dtype": options.dtype} if reduction.takes_dtype else {}
    if out is None:
        return operator.default(*args, **keywords)  # type: ignore[no-any-return]
    operator.out(*args, **keywords, out=out)
    return out
