"""The backends: the six ways in which a kernel can be written and run.

Each has a module here that says whether it can be used, and that compiles and launches its kernels. The
kernels themselves lie with their operators. A backend's module is imported on first use.
"""

from __future__ import annotations

import importlib
from functools import cache
from typing import NamedTuple, Protocol

import torch

NAMES = ("cuda", "cublaslt", "triton", "cute", "cpu", "reference")


class Backend(Protocol):
    """The functions of a backend's module."""

    def why_unavailable(self) -> str | None:
        """Returns why it can run nothing in this process, or None if it is available."""

    def why_not(self, device: torch.device) -> str | None:
        """Returns why it cannot run on this device, which may be that it is unavailable, or None."""


class ViewLaunchers(NamedTuple):
    """The two C++ entry points of a reduction kernel that takes any strides, and their packed parameters.

    `params` begins with a View (csrc/common/view.h), which holds the input's sizes, strides and reduced dims.
    """

    measure: int  # The address of the launcher that says how much scratch memory the view needs.
    launch: int  # The address of the launcher that reduces it.
    params: bytes


@cache
def backend(name: str) -> Backend:
    return importlib.import_module(f"{__name__}.{name}")


def available_backends() -> list[str]:
    """Lists the backends that work in this process.

    Returns:
        Those of `"cuda"`, `"cublaslt"`, `"triton"`, `"cute"`, `"cpu"` and `"reference"` that can run a call
        here.

    Example:
        >>> "reference" in redux.available_backends()
        True
    """
    return [name for name in NAMES if backend(name).why_unavailable() is None]
