"""What the public functions, such as `torch_reduce_ops.sum`, share.

Each of them calls the operator of the same name in `torch.ops.redux`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .arguments import as_tensor

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Every public function of an operator, by name."""

_redux = torch.ops.redux
P = ParamSpec("P")
R = TypeVar("R")

# The NumPy-style keywords that torch's functions also take.
_ALIASES = {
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
    renames = {alias: name for alias, name in _ALIASES.items() if name in parameters}

    def rename(*args: P.args, **kwargs: P.kwargs) -> R:
        for alias in tuple(kwargs):
            if alias in renames:
                if renames[alias] in kwargs:
                    raise TypeError(f"{code.co_name}() got both {renames[alias]} and {alias}; pass one")
                kwargs[renames[alias]] = kwargs.pop(alias)
        return function(*args, **kwargs)

    # torch.compile limits how often it compiles each code object, so the functions must not share one.
    rename.__code__ = rename.__code__.replace(co_name=code.co_name)
    FUNCTIONS[code.co_name] = rename
    return functools.wraps(function)(rename)


def call_operator(name: str, out: Tensor | None, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Calls `torch.ops.redux.<name>`, or its `.out` overload if `out` is given, and returns the result."""
    as_tensor(name, "input", input)
    if out is None:
        return getattr(_redux, name).default(input, *args, **kwargs)  # type: ignore[no-any-return]
    as_tensor(name, "out", out)
    # Dynamo refuses a strided `out=`, so there `out` is passed by position to a helper operator.
    if is_dynamo_compiling():
        getattr(_redux, f"_{name}_into")(out, input, *args, **kwargs)
    else:
        getattr(_redux, name).out(input, *args, **kwargs, out=out)
    return out
