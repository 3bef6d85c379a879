"""Plans a recurrence for the `triton` backend, on the one kernel of kernel.py."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._backends.triton.builder import TritonBuilder, pointer
from torch_reduce_ops._backends.triton.launch import float_bits
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.program import Program

from ..native import state_strides, vectors_of
from ..problem import TENSORS, VECTORS, Pass, Recurrence
from .kernel import recurrence_kernel

_COLUMNS_OF_A_PROGRAM = 16


class Layout(NamedTuple):
    """A tensor of vectors, as `Vectors` in native.py describes it."""

    sharing_heads: int
    sample: int
    token: int
    head: int
    channel: int


def plan(recurrence: Recurrence) -> Program:
    builder = TritonBuilder(recurrence.key.device, target_of(recurrence.key.device))
    sequences, heads, rows, columns = recurrence.final_state.shape
    arguments: dict[str, Any] = {}
    for name, tensor in zip(TENSORS, recurrence.tensors, strict=True):
        arguments[name] = pointer(tensor, tensor.dtype if tensor else torch.float32)
        if name in VECTORS:
            arguments[f"{name}_layout"] = Layout(*vectors_of(tensor, heads)[1:])
    builder.launch(
        recurrence_kernel,
        programs=sequences * heads * ceil_div(columns, _COLUMNS_OF_A_PROGRAM),
        warps=1,
        stages=1,
        asserts=recurrence.offsets is not None,
        **arguments,
        initial_strides=state_strides(recurrence.initial_state),
        tokens=recurrence.key.shape[1],
        heads=heads,
        columns=columns,
        scale_bits=float_bits(recurrence.scale),
        ROWS=rows,
        WIDTH=_COLUMNS_OF_A_PROGRAM,
        RUNS_BACK=recurrence.which.runs_back,
        HAS_BETA=recurrence.beta is not None,
        HAS_PROBE=recurrence.probe is not None,
        WRITES_UPDATES=recurrence.which.writes_updates,
        WRITES_OUT=recurrence.which is not Pass.PROBE_BACK,
        DECAYS_ROWS=recurrence.decays_rows,
        HAS_INITIAL_STATE=recurrence.initial_state is not None,
        IS_PACKED=recurrence.offsets is not None,
    )
    return builder.build("recurrence")
