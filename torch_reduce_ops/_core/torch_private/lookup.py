"""Looks up private names of torch, so that a missing one breaks only the feature that needs it."""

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
    """Says which private name this version of torch lacks, and which of our features needs it."""

    def __init__(self, feature: str, name: str) -> None:
        super().__init__(
            f"torch_reduce_ops needs {name} for {feature}, and torch {torch.__version__} lacks it. "
            "The rest of the package works; torch 2.11 to 2.16 have everything."
        )


def optional(name: str, otherwise: Any = None) -> Any:
    """Returns the object named "module:attribute", or `otherwise` if this torch lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


@cache
def required(feature: str, name: str) -> Any:
    """Returns the object named "module:attribute". If this torch lacks it, the error names `feature`."""
    if (value := optional(name)) is None:
        raise TorchLacksError(feature, name.replace(":", "."))
    return value


def required_attribute(feature: str, owner: Any, name: str) -> Any:
    """Returns a private attribute of one of torch's objects. If it is missing, the error names `feature`."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise TorchLacksError(feature, f"{type(owner).__module__}.{type(owner).__name__}.{name}") from None
