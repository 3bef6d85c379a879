"""The `triton` backend. Triton is imported, and each kernel compiled, on first use.

With `TRITON_INTERPRET=1` the kernels run on CPU tensors in Triton's interpreter, which is how they are tested
without a GPU.
"""

from __future__ import annotations

import os
import shutil
from functools import cache

import torch

from ..gpu import DeviceInfo, device_info, why_no_gpu, why_too_old


@cache
def _import() -> bool | str:
    """Imports Triton. Returns whether kernels are interpreted, or why it cannot be imported."""
    try:
        from . import launch, pdl, trees  # noqa: F401
        from .reducers import INTERPRETED
    except Exception as error:
        return f"triton cannot be imported ({type(error).__name__}: {error}); pip install triton"
    return bool(INTERPRETED)


def why_unavailable() -> str | None:
    interpreted = _import()
    if isinstance(interpreted, str):
        return why_no_gpu() if torch.version.hip else interpreted
    if interpreted:
        return None
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "gcc", "clang")):
        return why_no_gpu() or "triton needs a C compiler for its launcher, and none is on PATH"
    return why_no_gpu()


def why_not(device: torch.device) -> str | None:
    if device.type == "cpu" and "TRITON_INTERPRET" in os.environ and _import() is not False:
        return why_unavailable()
    if device.type != "cuda":
        return "takes only CUDA tensors, or CPU tensors under TRITON_INTERPRET=1"
    return why_too_old(device) or why_unavailable()


def target_of(device: torch.device) -> DeviceInfo:
    """Returns the GPU to plan for. The interpreter counts as a small one of architecture 0."""
    return DeviceInfo(2, 0, 0) if _import() is True else device_info(device)


def architecture_of(device: torch.device) -> int:
    """Returns 90 for sm_90, and 0 for the interpreter."""
    return target_of(device).architecture
