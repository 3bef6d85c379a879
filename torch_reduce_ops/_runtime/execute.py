"""Runs a program in Python.

This is how a call runs the first time. From then on csrc/runtime/execute.cpp runs the same program, unless
one of its steps needs Python.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._core.operand import Operand
from .._core.program import SCRATCH, Argument, Program, Step
from .._core.torch_private.eager import current_cuda_device

Buffers = Mapping[str, Tensor | None]


def _resolve(argument: Argument, buffers: Buffers) -> Any:
    """Returns the tensor that a step's argument stands for. A constant stands for itself."""
    if isinstance(argument, str):
        return buffers[argument]
    if not isinstance(argument, Operand):
        return argument
    base = buffers[argument.buffer]
    assert base is not None
    base = base.detach().view(argument.dtype)
    offset = base.storage_offset() + argument.offset_bytes // base.itemsize
    return base.as_strided(argument.shape, argument.strides, offset)


def run_steps(steps: Iterable[Step], buffers: Buffers) -> None:
    for action, arguments in steps:
        action(*[_resolve(argument, buffers) for argument in arguments])


def execute(program: Program, device: torch.device, buffers: Buffers) -> None:
    """Runs the program's steps on the tensors in `buffers`. Its checks are left to the caller."""
    if program.scratch_bytes:
        buffers = {**buffers, SCRATCH: torch.empty(program.scratch_bytes, dtype=torch.uint8, device=device)}
    if device.type == "cuda" and current_cuda_device() != device.index:
        with torch.cuda.device(device):
            run_steps(program.steps, buffers)
    else:
        run_steps(program.steps, buffers)
