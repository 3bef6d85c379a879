"""What the operators' Python functions share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .arguments import as_tensor

FUNCTIONS: dict[str, Callable[..., Any]] = {}

_redux = torch.ops.redux
P = ParamSpec("P")
R = TypeVar("R")

_OTHER_NAMES = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
}


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Marks an operator's function. It then takes `axis=`, `keepdims=` and the like, as torch's do."""
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount]
    renames = {other: name for other, name in _OTHER_NAMES.items() if name in parameters}

    def rename(*args: P.args, **kwargs: P.kwargs) -> R:
        for other in tuple(kwargs):
            if other in renames:
                if renames[other] in kwargs:
                    raise TypeError(f"{code.co_name}() got both {renames[other]} and {other}; pass one")
                kwargs[renames[other]] = kwargs.pop(other)
        return function(*args, **kwargs)

    # torch.compile limits the compiles of each code object, so the functions must not share one.
    rename.__code__ = rename.__code__.replace(co_name=code.co_name)
    FUNCTIONS[code.co_name] = rename
    return functools.wraps(function)(rename)


def call_operator(name: str, out: Tensor | None, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    as_tensor(name, "input", input)
    if out is None:
        return getattr(_redux, name).default(input, *args, **kwargs)  # type: ignore[no-any-return]
    as_tensor(name, "out", out)
    if is_dynamo_compiling():
        getattr(_redux, f"_{name}_into")(out, input, *args, **kwargs)
    else:
        getattr(_redux, name).out(input, *args, **kwargs, out=out)
    return out
