"""CUDA C++ kernels. Their launches are planned in Python, and passed to csrc/cuda/ as bytes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from .. import Kernel
from ..gpu import DeviceInfo, device_info, why_no_gpu
from ..native import NativeLaunch, library, load_library, native_kernel, pack


def why_unavailable() -> str | None:
    loaded = why_no_gpu() or load_library("cuda")
    return loaded if isinstance(loaded, str) else None


@cache
def _query(device: torch.device) -> DeviceInfo | str:
    """The GPU, with the architecture that its code was compiled for; or why it has no code."""
    try:
        with torch.cuda.device(device):
            architecture, cluster_blocks = library("cuda").query_device()
            return device_info(device)._replace(architecture=architecture, cluster_blocks=cluster_blocks)
    except RuntimeError as error:
        return (
            f"cannot run on this sm_{device_info(device).architecture} GPU ({error}); "
            "reinstall with the GPU visible, or with it in TORCH_CUDA_ARCH_LIST"
        )


def why_not(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "takes only CUDA tensors"
    found = why_unavailable() or _query(device)
    return found if isinstance(found, str) else None


def compiled_for(device: torch.device) -> DeviceInfo:
    found = _query(device)
    assert isinstance(found, DeviceInfo)
    return found


def cuda_launch(launcher: str, params: tuple[Any, ...], device: torch.device) -> NativeLaunch:
    """Returns a step's action, which calls the launcher of this name in csrc/cuda/ with these parameters."""
    return NativeLaunch(library("cuda"), launcher, pack(params), device.index)


def cuda_kernel(  # LEGACY
    name: str, device: torch.device, launches: Sequence[tuple[str, bytes]], scratch_bytes: int = 0
) -> Kernel:
    steps = [NativeLaunch(library("cuda"), *launch, device.index) for launch in launches]
    return native_kernel(name, steps, scratch_bytes)
