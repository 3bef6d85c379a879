"""Attention's arguments, their checks, and the layout of its result.

An `Operand` is a tensor's layout without its data. Under `torch.compile` its sizes may be symbolic, and
`known(condition)` is then False if the condition depends on data that the compiler cannot see.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic

import torch
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dtypes import FLOATS, HALVES, check_dtype
from torch_reduce_ops._core.geometry import dense_strides
from torch_reduce_ops._core.operand import Operand, broadcast_shapes, broadcasts_to, check_same_device
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.rules import TensorT

from .problem import LARGEST_HEAD_ON_A_GPU

NAME = "scaled_dot_product_attention"
_MOST_ROWS = 1 << 30  # Kernels count rows in 32 bits.


class AttentionCall(NamedTuple, Generic[TensorT]):
    """A call of attention, or of its backward operator, which alone has `result` and `grad`."""

    query: TensorT
    key: TensorT
    value: TensorT
    attn_mask: TensorT | None
    is_causal: bool
    scale: float | None
    enable_gqa: bool
    result: TensorT | None = None
    grad: TensorT | None = None


def heads_of(shape: Sequence[int]) -> int:
    return shape[-3] if len(shape) > 2 else 1


def scale_of(call: AttentionCall[Any]) -> Any:
    """Returns the factor of the scores. With a head size of 0 the scores are all 0, so any factor will do."""
    return 1 / torch.sym_sqrt(torch.sym_max(call.query.shape[-1], 1)) if call.scale is None else call.scale


def key_heads_of(call: AttentionCall[Any], heads: int) -> int:
    """Returns how many heads the kernels see in the keys and the values.

    If the two have different numbers of heads, both are repeated to `heads`, which is the result's number.
    """
    key_heads = heads_of(call.key.shape)
    return key_heads if known(key_heads == heads_of(call.value.shape)) else heads


def _result_shape(call: AttentionCall[Operand]) -> tuple[int, ...]:
    """Broadcasts the batch dims and the heads of the query, key and value, or raises if they do not suit."""
    shapes = [tuple(tensor.shape) for tensor in (call.query, call.key, call.value)]
    if call.enable_gqa:
        if min(map(len, shapes)) < 3:
            raise IndexError(f"redux::{NAME}: enable_gqa needs a dim of heads, but got shapes {shapes}")
        query_heads, key_heads, value_heads = map(heads_of, shapes)
        for name, heads in (("key", key_heads), ("value", value_heads)):
            if known(heads != query_heads) and (known(heads == 0) or known(query_heads % heads != 0)):
                raise RuntimeError(
                    f"redux::{NAME}: Number of heads in {name} ({heads}) must divide "
                    f"the number of heads in query ({query_heads})"
                )
        shapes = [(*shape[:-3], query_heads, *shape[-2:]) for shape in shapes]
    query, key, value = shapes
    leading = broadcast_shapes(NAME, broadcast_shapes(NAME, query[:-2], key[:-2]), value[:-2])
    return *leading, query[-2], value[-1]


def laid_out_as(model: Operand, shape: Sequence[int]) -> Operand:
    """Returns a dense layout for `shape`, with the heads and the rows in the same order in memory as `model`.

    Transformers usually pass a transposed view of a (batch, rows, heads, size) tensor. If the result lies in
    memory in that order too, they can merge its heads without a copy.
    """
    if not (len(shape) == len(model.shape) == 4 and known(model.strides[1] < model.strides[2])):
        return Operand.contiguous(shape, model.dtype, model.device)
    not_empty: list[Any] = [torch.sym_max(size, 1) for size in shape]
    return Operand(tuple(shape), dense_strides(not_empty, (3, 1, 2, 0)), model.dtype, model.device)


def checked_result(call: AttentionCall[Operand]) -> Operand:
    """Checks the query, key, value and mask, and returns the layout of attention's result."""
    op, query, key, value, mask = f"redux::{NAME}", call.query, call.key, call.value, call.attn_mask
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"{op}: Expected query, key, and value to have the same dtype, "
            f"but got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    check_same_device(NAME, query, key, value, mask)
    on_gpu = query.device.type == "cuda"
    if on_gpu:
        check_dtype(NAME, query.dtype, (*HALVES, torch.float32), "a query on a GPU")
    check_dtype(NAME, query.dtype, FLOATS, "a query")
    shapes = [list(tensor.shape) for tensor in (query, key, value)]
    if min(map(len, shapes)) < 2:
        raise RuntimeError(f"{op}: Expected query, key, and value to all be at least 2 dimensional: {shapes}")
    (queries, head_size), keys, value_size = query.shape[-2:], key.shape[-2], value.shape[-1]
    if known(head_size != key.shape[-1]) or known(keys != value.shape[-2]):
        raise RuntimeError(
            f"{op}: query and key need one head size, and key and value one length, but got {shapes}"
        )
    if on_gpu and any(known(size > LARGEST_HEAD_ON_A_GPU) for size in (head_size, value_size)):
        raise RuntimeError(
            f"{op}: on a GPU the head size is at most {LARGEST_HEAD_ON_A_GPU}, but got shapes {shapes}"
        )
    shape = _result_shape(call)
    if any(type(rows) is int and rows > _MOST_ROWS for rows in (heads_of(shape) * queries, keys)):
        raise RuntimeError(
            f"{op}: a batch element has at most 2^30 keys, and queries in all its heads: {shapes}"
        )
    if mask:
        if mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise RuntimeError(
                f"{op}: Expected attn_mask dtype to be bool or float or to match query dtype, "
                f"but got {mask.dtype} and {query.dtype}"
            )
        scores = [*shape[:-1], keys]
        if not broadcasts_to(mask.shape, scores):
            raise RuntimeError(f"{op}: attn_mask of shape {list(mask.shape)} cannot be expanded to {scores}")
    return laid_out_as(query, shape)
