"""CuTe DSL kernels. Launches are planned without the DSL, and compiled when they first run."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch

from ..gpu import device_info, why_no_gpu, why_too_old
from . import compiler
from .launch import Plan


def why_unavailable() -> str | None:
    return why_no_gpu() or compiler.why_broken() or compiler.why_driver_too_old()


def why_not(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "takes only CUDA tensors"
    return why_too_old(device) or why_unavailable()


def lazily_bound(plan: Plan, device: torch.device) -> Callable[[], list[Callable[..., None]]]:
    return cache(lambda: [compiler.bind(each, device_info(device).architecture) for each in plan.launches])
