"""Checks the arguments of `gated_delta_rule`.

Tensors are `Operand`s here, which are layouts without data. Their sizes are symbolic while a compiler traces.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dtypes import HALVES, INDEX_DTYPES, check_dtype
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.rules import TensorT

NAME = "gated_delta_rule"


class DeltaRuleCall(NamedTuple, Generic[TensorT]):
    query: TensorT
    key: TensorT
    value: TensorT
    g: TensorT
    beta: TensorT | None
    scale: float | None
    initial_state: TensorT | None
    cu_seqlens: TensorT | None


def _check_shape(name: str, operand: Operand | None, *shapes: Sequence[int]) -> None:
    if operand and not any(same_shape(operand.shape, shape) for shape in shapes):
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise RuntimeError(
            f"redux::{NAME}: {name} must have the shape {expected}, but has {list(operand.shape)}"
        )


def state_shape(batch: int, offsets: Operand | None, *sizes: int) -> tuple[int, ...]:
    return offsets.shape[0] - 1 if offsets else batch, *sizes


def checked_state_shape(call: DeltaRuleCall[Operand]) -> tuple[int, ...]:
    """Checks a call, and returns the shape of its states."""
    query, key, value, g, beta, scale, initial_state, offsets = call
    check_same_device(NAME, query, key, value, g, beta, initial_state, offsets)
    for name, operand in zip(call._fields, (query, key, value, g, beta), strict=False):
        if operand:
            check_dtype(NAME, operand.dtype, (*HALVES, torch.float32), name)
    if len(query.shape) != 4 or len(value.shape) != 4:
        raise RuntimeError(
            f"redux::{NAME}: query and value must have the dims (batch, tokens, heads, channels), but have "
            f"the shapes {list(query.shape)} and {list(value.shape)}"
        )
    (batch, tokens, heads, rows), (value_heads, columns) = query.shape, value.shape[2:]
    if known(heads == 0) or known(rows == 0) or known(value_heads % heads != 0):
        raise RuntimeError(
            f"redux::{NAME}: query must have heads and channels, and value a multiple of its heads, but they "
            f"have the shapes {list(query.shape)} and {list(value.shape)}"
        )
    _check_shape("key", key, query.shape)
    _check_shape("value", value, (batch, tokens, value_heads, columns))
    _check_shape("g", g, (batch, tokens, value_heads), (batch, tokens, value_heads, rows))
    _check_shape("beta", beta, (batch, tokens, value_heads))
    if isinstance(scale, float) and not math.isfinite(scale):
        raise ValueError(f"redux::{NAME}: scale must be finite, but is {scale}")
    if offsets:
        check_dtype(NAME, offsets.dtype, INDEX_DTYPES, "cu_seqlens")
        if len(offsets.shape) != 1 or known(offsets.shape[0] == 0) or known(batch != 1):
            raise RuntimeError(
                f"redux::{NAME}: cu_seqlens must be a vector of at least one offset, for a batch of 1, but "
                f"it has the shape {list(offsets.shape)}, and the batch is {batch}"
            )
    shape = state_shape(batch, offsets, value_heads, rows, columns)
    if initial_state:
        check_dtype(NAME, initial_state.dtype, (torch.float32,), "initial_state")
        _check_shape("initial_state", initial_state, shape)
    return shape


def check_offsets(tokens: int, offsets: Tensor) -> None:
    """Raises unless the offsets are valid. It runs on the CPU, and a GPU's kernel asserts the same."""
    if (offsets[1:] < offsets[:-1]).any():
        raise RuntimeError(f"redux::{NAME}: cu_seqlens must not decrease")
    first, last = int(offsets[0]), int(offsets[-1])
    if first < 0 or last > tokens:
        raise IndexError(
            f"redux::{NAME}: cu_seqlens runs from {first} to {last}, but the input has {tokens} tokens"
        )
