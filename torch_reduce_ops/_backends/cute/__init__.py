"""The `cute` backend: kernels in NVIDIA's CuTe DSL.

Launches are planned without importing the DSL (launch.py), and compiled when they first run (compiler.py).
The C++ runtime cannot make these launches, so every call on this backend goes through Python.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torch_reduce_ops._core.geometry import VECTOR_BYTES, round_up
from torch_reduce_ops._core.program import Program, Step
from torch_reduce_ops._core.torch_private.eager import current_cuda_stream

from ..gpu import device_info, why_no_gpu, why_too_old
from . import compiler
from .launch import Launches


def why_unavailable() -> str | None:
    return why_no_gpu() or compiler.why_broken() or compiler.why_driver_too_old()


def why_not(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "takes only CUDA tensors"
    return why_too_old(device) or why_unavailable()


def program_of(planned: Launches, device: torch.device, *buffers: str | None) -> Program:
    """Returns a program that makes the launches in turn, passing each the addresses of three `buffers`.

    All launches are one step, which saves host time. They are all compiled before the first one writes.
    """
    kernels: list[Callable[..., None]] | None = None

    def launch_all(first: Tensor, second: Tensor | None, out: Tensor) -> None:
        nonlocal kernels
        if kernels is None:
            kernels = [compiler.bind(launch, device_info(device).architecture) for launch in planned.launches]
        addresses = first.data_ptr(), 0 if second is None else second.data_ptr(), out.data_ptr()
        stream = current_cuda_stream(device.index)
        for kernel in kernels:
            kernel(*addresses, stream)

    # With a rounded size the step is handed the scratch tensor itself, which is quicker than a view of it.
    return Program(planned.name, [Step(launch_all, buffers)], round_up(planned.scratch_bytes, VECTOR_BYTES))
