"""The parameters that the `cpu` and `cuda` backends share. They mirror csrc/common/recurrence.h."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._core.operand import Operand

from .problem import VECTORS, Pass, Recurrence


class Vectors(NamedTuple):
    element: torch.dtype = torch.float32
    sharing_heads: int = 1  # How many heads of the states each head of this tensor serves.
    sample_stride: int = 0
    token_stride: int = 0
    head_stride: int = 0
    channel_stride: int = 0


class StateStrides(NamedTuple):
    sequence: int = 0
    head: int = 0
    row: int = 0
    column: int = 0


class Problem(NamedTuple):
    which: Pass
    sequences: int
    tokens: int
    heads: int
    rows: int
    columns: int
    decays_rows: int
    scale: float
    vectors: tuple[Vectors, ...]
    initial_state: StateStrides


def vectors_of(operand: Operand | None, heads: int) -> Vectors:
    return Vectors(operand.dtype, heads // operand.shape[2], *operand.strides) if operand else Vectors()


def state_strides(state: Operand | None) -> StateStrides:
    return StateStrides(*state.strides) if state else StateStrides()


def native_problem(recurrence: Recurrence) -> Problem:
    sequences, heads, rows, columns = recurrence.final_state.shape
    sizes = sequences, recurrence.key.shape[1], heads, rows, columns
    vectors = tuple(vectors_of(getattr(recurrence, name), heads) for name in VECTORS)
    initial_state = state_strides(recurrence.initial_state)
    return Problem(recurrence.which, *sizes, recurrence.decays_rows, recurrence.scale, vectors, initial_state)
