"""Plans a recurrence for the `cuda` backend, whose kernels are in csrc/cuda/recurrence/."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch_reduce_ops._backends.cuda import compiled_for, cuda_launch
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, Pdl, launch_config
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.geometry import ceil_div, round_up
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import Program, ProgramBuilder

from .native import Problem, native_problem
from .problem import VECTORS, Pass, Recurrence

# These four are compiled into the kernels.
MOST_ROWS, _THREADS, _COLUMNS_OF_A_BLOCK, _QUAD = 256, 256, 32, 4
# The kernel for decoding takes sequences of at most this many tokens in the mean.
_MOST_DECODED_TOKENS = 4
_RESULTS = "out", "probed"


@mirrors("cuda/recurrence/params.h")
class RecurrenceParams(NamedTuple):
    config: LaunchConfig
    problem: Problem


def _add_launch(builder: ProgramBuilder, kernel: str, recurrence: Recurrence, starts_early: bool) -> None:
    problem, device = native_problem(recurrence), recurrence.key.device
    blocks = problem.sequences * problem.heads * ceil_div(problem.columns, _COLUMNS_OF_A_BLOCK)
    config = launch_config(compiled_for(device), blocks, (_THREADS,))
    params = RecurrenceParams(config if starts_early else config._replace(pdl=Pdl.OFF), problem)
    builder.add_step(cuda_launch(kernel, params, device), *recurrence.tensors)


def _is_in_quads(operand: Operand) -> bool:
    """Returns whether the kernel for prefill can take four channels with each access."""
    *outer, (channels, channel_stride) = zip(operand.shape, operand.strides, strict=True)
    offsets = [
        operand.misalignment // operand.dtype.itemsize,
        *(stride for size, stride in outer if size > 1),
    ]
    return channel_stride == 1 and all(number % _QUAD == 0 for number in (channels, *offsets))


def _add_prefill(builder: ProgramBuilder, recurrence: Recurrence) -> list[str]:
    """Adds the kernel for prefill, and returns the names of the tensors that it needs copies of."""
    copies: dict[str, Any] = {}
    for name in VECTORS:
        operand = getattr(recurrence, name)
        if operand is None or _is_in_quads(operand) or (name in ("g", "beta") and operand.strides[3] == 0):
            continue
        *outer, channels = operand.shape
        padded = builder.temporary((*outer, round_up(channels, _QUAD)), operand.dtype)
        if channels % _QUAD or name in _RESULTS:
            builder.fill(padded, 0)
        copies[name] = padded.narrow(3, 0, channels)
        if name not in _RESULTS:
            builder.copy(copies[name], operand)
    # Blocks that started early would crowd onto the few free multiprocessors, and stay there to their end.
    _add_launch(builder, "recurrence_prefill", recurrence._replace(**copies), starts_early=False)
    for name in _RESULTS:
        if name in copies:
            builder.copy(getattr(recurrence, name), copies[name])
    return list(copies)


def plan(recurrence: Recurrence) -> Program:
    builder, tokens = ProgramBuilder(recurrence.key.device), math.prod(recurrence.key.shape[:2])
    is_short = tokens <= _MOST_DECODED_TOKENS * recurrence.final_state.shape[0]
    if is_short and recurrence.which in (Pass.DELTA, Pass.PLAIN):
        _add_launch(builder, "recurrence_decode", recurrence, starts_early=True)
        return builder.build("recurrence for decoding")
    copied = " and ".join(_add_prefill(builder, recurrence))
    return builder.build("recurrence for prefill" + (copied and f", with a copy of {copied}"))
