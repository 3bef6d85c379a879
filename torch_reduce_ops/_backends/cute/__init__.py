"""The `cute` backend: kernels in NVIDIA's CuTe DSL.

Launches are planned without importing the DSL (launch.py), and compiled when they first run (compiler.py).
The C++ runtime cannot make these launches, so every call on this backend goes through Python.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_reduce_ops._core.torch_private.eager import current_cuda_stream

from ..gpu import device_info, why_no_gpu, why_too_old
from . import compiler
from .launch import Launch


def why_unavailable() -> str | None:
    return why_no_gpu() or compiler.why_broken() or compiler.why_driver_too_old()


def why_not(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "takes only CUDA tensors"
    return why_too_old(device) or why_unavailable()


@dataclass
class Launches:
    """A callable step of a program, which makes these launches in turn and passes each three addresses.

    The tensors are (left, right, out) for an add, and (input, partial totals or None, out) for a reduction.
    Making all launches in one step saves host time. All are compiled before the first one runs, so a failed
    compile leaves `out` untouched.
    """

    device: torch.device
    launches: list[Launch]
    _kernels: list[Callable[..., None]] | None = None

    def __call__(self, first: Tensor, second: Tensor | None, out: Tensor) -> None:
        if self._kernels is None:
            architecture = device_info(self.device).architecture
            self._kernels = [compiler.bind(launch, architecture) for launch in self.launches]
        addresses = first.data_ptr(), 0 if second is None else second.data_ptr(), out.data_ptr()
        stream = current_cuda_stream(self.device.index)
        for kernel in self._kernels:
            kernel(*addresses, stream)
