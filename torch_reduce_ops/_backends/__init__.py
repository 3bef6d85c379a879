"""What the kernels of every kind share on each backend. Each is imported on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol

import torch

NAMES = ("cuda", "triton", "cute", "cpu", "reference")


class Backend(Protocol):
    """The functions of a backend's module."""

    def why_unavailable(self) -> str | None:
        """Why it can run nothing in this process."""

    def why_not(self, device: torch.device) -> str | None:
        """Why it cannot run on this device, being unavailable included."""


class ViewLaunchers(NamedTuple):
    """Two Launchers whose parameters begin with a View (csrc/common/view.h), which C++ may change."""

    measure: int
    launch: int
    params: bytes


class Kernel(NamedTuple):  # LEGACY
    name: str
    run: Callable[..., None]
    native: None = None


@cache
def backend(name: str) -> Backend:
    return importlib.import_module(f"{__name__}.{name}")


def available_backends() -> list[str]:
    """The names of the backends that work in this process."""
    return [name for name in NAMES if backend(name).why_unavailable() is None]
