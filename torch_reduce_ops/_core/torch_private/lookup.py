"""Finds a private name, or says which feature is lost without it."""

from __future__ import annotations

import pkgutil
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    OpOverload = torch._ops.OpOverload
else:
    OpOverload = Any
KeySet = torch.DispatchKeySet


class TorchLacksError(RuntimeError):
    def __init__(self, feature: str, name: str) -> None:
        super().__init__(
            f"torch_reduce_ops needs {name} for {feature}, and torch {torch.__version__} lacks it. "
            "The rest of the package works; torch 2.11 to 2.16 have everything."
        )


def optional(name: str, otherwise: Any = None) -> Any:
    """`name` is "module:attribute"."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


@cache
def required(feature: str, name: str) -> Any:
    found = optional(name)
    if found is None:
        raise TorchLacksError(feature, name.replace(":", "."))
    return found


def required_attribute(feature: str, owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise TorchLacksError(feature, f"{type(owner).__module__}.{type(owner).__name__}.{name}") from None
