"""The `cuda` backend: the CUDA C++ kernels of csrc/cuda/, whose launches are planned in Python."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from ..gpu import DeviceInfo, device_info, why_no_gpu
from ..native import NativeLaunch, library, load_library, pack


def why_unavailable() -> str | None:
    loaded = why_no_gpu() or load_library("cuda")
    return loaded if isinstance(loaded, str) else None


@cache
def _query(device: torch.device) -> DeviceInfo | str:
    """Returns the GPU's facts as the compiled kernels see them, or why the library has no code for it."""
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
    answer = why_unavailable() or _query(device)
    return answer if isinstance(answer, str) else None


def compiled_for(device: torch.device) -> DeviceInfo:
    """Returns the GPU's properties, with the architecture that its kernels were compiled for.

    `why_not(device)` must have returned None.
    """
    info = _query(device)
    assert isinstance(info, DeviceInfo)
    return info


def cuda_launch(launcher: str, params: tuple[Any, ...], device: torch.device) -> NativeLaunch:
    """Returns a step's action, which calls the launcher of this name in csrc/cuda/ with these parameters."""
    return NativeLaunch(library("cuda"), launcher, pack(params), device.index)
