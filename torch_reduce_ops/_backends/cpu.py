"""The `cpu` backend: the C++ kernels of csrc/cpu/, which run on torch's own threads."""

from __future__ import annotations

from typing import Any

import torch

from .native import NativeLaunch, library, load_library, pack


def why_unavailable() -> str | None:
    loaded = load_library("cpu")
    return loaded if isinstance(loaded, str) else None


def why_not(device: torch.device) -> str | None:
    return why_unavailable() if device.type == "cpu" else "takes only CPU tensors"


def cpu_launch(launcher: str, params: tuple[Any, ...]) -> NativeLaunch:
    """Returns a step's action, which calls the launcher of this name in csrc/cpu/ with these parameters."""
    return NativeLaunch(library("cpu"), launcher, pack(params))
