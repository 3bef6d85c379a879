"""Checks attention's calls, and lays out their results.

An `Operand` is a tensor's layout without its data. Under `torch.compile` its sizes may be symbolic, and
`known(condition)` is then False if the condition depends on data that the compiler cannot see.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_reduce_ops._core.dtypes import FLOATS, HALVES, INDEX_DTYPES, check_dtype, widened
from torch_reduce_ops._core.geometry import dense_strides
from torch_reduce_ops._core.operand import (
    Operand,
    broadcast_shapes,
    broadcasts_to,
    check_same_device,
    same_shape,
)
from torch_reduce_ops._core.torch_private.compiler import known

from .call import AttentionCall, heads_of
from .problem import LARGEST_HEAD_ON_A_GPU

_MOST_ROWS = 1 << 30  # Kernels count rows in 32 bits.


def laid_out_as(model: Operand, shape: Sequence[int]) -> Operand:
    """Returns a dense layout for `shape`, with the heads and the rows in the same order in memory as `model`.

    Transformers usually pass a transposed view of a (batch, rows, heads, size) tensor. If the result lies in
    memory in that order too, they can merge its heads without a copy.
    """
    if not (len(shape) == len(model.shape) == 4 and known(model.strides[1] < model.strides[2])):
        return Operand.contiguous(shape, model.dtype, model.device)
    not_empty: list[Any] = [torch.sym_max(size, 1) for size in shape]
    return Operand(tuple(shape), dense_strides(not_empty, (3, 1, 2, 0)), model.dtype, model.device)


def _statistics(query: Operand, leading: Sequence[int], queries: int) -> Operand:
    """Returns the layout (*leading, 3, queries), in which each of the three statistics is contiguous."""
    stacked = Operand.contiguous((3, *leading, queries), widened(query.dtype), query.device)
    return stacked.permute([*range(1, len(leading) + 1), 0, len(leading) + 1])


def _check_rows(call: AttentionCall[Operand], *counts: int) -> None:
    if any(type(count) is int and count > _MOST_ROWS for count in counts):
        shapes = [list(tensor.shape) for tensor in (call.query, call.key, call.value)]
        raise RuntimeError(
            f"redux::{call.function_name}: a batch element has at most 2^30 keys, "
            f"and queries in all its heads: {shapes}"
        )


def _check_either_function(call: AttentionCall[Operand]) -> None:
    """Checks the devices, dtypes, head sizes and options, for which the two functions have the same rules."""
    name, query, key, value = call.function_name, call.query, call.key, call.value
    op, shapes = f"redux::{name}", [list(tensor.shape) for tensor in (query, key, value)]
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"{op}: Expected query, key, and value to have the same dtype, "
            f"but got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    check_same_device(name, *[argument for argument in call if isinstance(argument, Operand)])
    on_gpu = query.device.type == "cuda"
    if on_gpu:
        check_dtype(name, query.dtype, (*HALVES, torch.float32), "a query on a GPU")
    check_dtype(name, query.dtype, FLOATS, "a query")
    if min(map(len, shapes)) < 2:
        raise RuntimeError(f"{op}: Expected query, key, and value to all be at least 2 dimensional: {shapes}")
    if known(query.shape[-1] != key.shape[-1]) or known(key.shape[-2] != value.shape[-2]):
        raise RuntimeError(
            f"{op}: query and key need one head size, and key and value one length, but got {shapes}"
        )
    if on_gpu and any(known(tensor.shape[-1] > LARGEST_HEAD_ON_A_GPU) for tensor in (key, value)):
        raise RuntimeError(
            f"{op}: on a GPU the head size is at most {LARGEST_HEAD_ON_A_GPU}, but got shapes {shapes}"
        )
    if known(call.left < -1) or known(call.right < -1):
        raise ValueError(f"{op}: window_size must be -1 or more, but got {call.left, call.right}")
    if call.softcap is not None and not 1e-30 <= call.softcap <= 1e30:
        raise ValueError(
            f"{op}: softcap must be a positive number (from 1e-30 to 1e30) or None, but got {call.softcap}"
        )
    if not 0 <= call.dropout_p <= 1:
        raise RuntimeError(f"{op}: dropout probability has to be between 0 and 1, but got {call.dropout_p}")
    if call.sinks:
        check_dtype(name, call.sinks.dtype, FLOATS, "sinks")


def _check_one_per_head(call: AttentionCall[Operand], leading: Sequence[int]) -> None:
    """Checks the sinks and the seeds against the result's batch dims and heads."""
    leading = list(leading) or [1]
    for name, tensor in (("sinks", call.sinks), ("seeds", call.seeds)):
        if tensor and not (
            same_shape(tensor.shape[-1:], leading[-1:]) and broadcasts_to(tensor.shape, leading)
        ):
            raise RuntimeError(
                f"redux::{call.function_name}: {name} must have one entry for each of the {leading[-1]} "
                f"query heads, but has shape {list(tensor.shape)}"
            )
    if call.seeds:
        check_dtype(call.function_name, call.seeds.dtype, (torch.int64,), "seeds")


def leading_dims(shapes: Sequence[Sequence[int]], enable_gqa: bool) -> tuple[int, ...]:
    """Broadcasts the batch dims and the heads of the query, key and value, or raises if they do not suit."""
    name = "scaled_dot_product_attention"
    if enable_gqa:
        if min(map(len, shapes)) < 3:
            raise IndexError(f"redux::{name}: enable_gqa needs a dim of heads, but got shapes {shapes}")
        query_heads, key_heads, value_heads = map(heads_of, shapes)
        for tensor, heads in (("key", key_heads), ("value", value_heads)):
            if known(heads != query_heads) and (known(heads == 0) or known(query_heads % heads != 0)):
                raise RuntimeError(
                    f"redux::{name}: Number of heads in {tensor} ({heads}) must divide "
                    f"the number of heads in query ({query_heads})"
                )
        shapes = [(*shape[:-3], query_heads, *shape[-2:]) for shape in shapes]
    query, key, value = shapes
    return broadcast_shapes(name, broadcast_shapes(name, query[:-2], key[:-2]), value[:-2])


def _padded_results(call: AttentionCall[Operand]) -> list[Operand]:
    op, query, mask = f"redux::{call.function_name}", call.query, call.attn_mask
    leading = leading_dims([tuple(tensor.shape) for tensor in (query, call.key, call.value)], call.enable_gqa)
    queries, keys = query.shape[-2], call.key.shape[-2]
    shape = *leading, queries, call.value.shape[-1]
    _check_rows(call, heads_of(shape) * queries, keys)
    _check_one_per_head(call, leading)
    if mask:
        if mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise RuntimeError(
                f"{op}: Expected attn_mask dtype to be bool or float or to match query dtype, "
                f"but got {mask.dtype} and {query.dtype}"
            )
        scores = [*leading, queries, keys]
        if not broadcasts_to(mask.shape, scores):
            raise RuntimeError(f"{op}: attn_mask of shape {list(mask.shape)} cannot be expanded to {scores}")
    return [laid_out_as(query, shape), _statistics(query, leading, queries)]


def _check_index_tensors(call: AttentionCall[Operand]) -> None:
    """Checks the dtypes and shapes of the tensors that say where packed sequences lie."""
    op, table = "redux::varlen_attn", call.block_table
    assert call.cu_seq_q
    if len(call.cu_seq_q.shape) != 1 or known(call.cu_seq_q.shape[0] < 1):
        shape = list(call.cu_seq_q.shape)
        raise RuntimeError(f"{op}: cu_seq_q must have the shape (sequences + 1,), but has {shape}")
    if table and not call.seqused_k:
        raise ValueError(f"{op}: block_table needs seqused_k, which says how many keys each sequence has")
    if not (table or call.cu_seq_k):
        raise ValueError(f"{op}: cu_seq_k may be None only if there is a block_table")
    sequences = call.cu_seq_q.shape[0] - 1
    expected_shapes = {
        "cu_seq_q": [sequences + 1],
        "cu_seq_k": [sequences + 1],
        "seqused_k": [sequences],
        "block_table": [sequences, table.shape[-1] if table and table.shape else 1],
    }
    for name, expected in expected_shapes.items():
        if tensor := getattr(call, name):
            check_dtype("varlen_attn", tensor.dtype, INDEX_DTYPES, name)
            if not same_shape(tensor.shape, expected):
                raise RuntimeError(
                    f"{op}: for {sequences} sequences, {name} must have the shape {expected}, "
                    f"but has {list(tensor.shape)}"
                )
    if known(call.max_q < 0) or known(call.max_k < 0):
        raise ValueError(f"{op}: max_q and max_k must not be negative, but got {call.max_q} and {call.max_k}")


def _packed_results(call: AttentionCall[Operand]) -> list[Operand]:
    op, query, key, value = "redux::varlen_attn", call.query, call.key, call.value
    key_dims = "pages, page size, heads, size" if call.block_table else "tokens, heads, size"
    key_rank = 4 if call.block_table else 3
    if (
        len(query.shape) != 3
        or len(key.shape) != key_rank
        or not same_shape(key.shape[:-1], value.shape[:-1])
    ):
        raise RuntimeError(
            f"{op}: query must be (tokens, heads, size), and key and value must both be ({key_dims}), "
            f"but got {[list(tensor.shape) for tensor in (query, key, value)]}"
        )
    if call.block_table and known(key.shape[1] == 0):
        raise RuntimeError(f"{op}: a page must hold at least one key")
    queries, heads, key_heads = query.shape[0], query.shape[1], key.shape[-2]
    if known(heads != key_heads):
        if not call.enable_gqa:
            raise ValueError(
                f"{op}: Expect query and key/value to have the same number of heads, "
                f"but got {heads} and {key_heads}. Try setting enable_gqa=True"
            )
        if known(key_heads == 0) or known(heads % key_heads != 0):
            raise ValueError(
                f"{op}: Expect number of query heads to be a multiple of kv heads, but got {heads} and "
                f"{key_heads}"
            )
    _check_index_tensors(call)
    _check_rows(call, heads * queries, math.prod(key.shape[:-2]))
    _check_one_per_head(call, [heads])
    out = Operand.contiguous((queries, heads, value.shape[-1]), query.dtype, query.device)
    return [out, _statistics(query, [heads], queries)]


def forward_results(call: AttentionCall[Operand]) -> list[Operand]:
    """Checks a call, and returns the layouts of its result and of its statistics (problem.py)."""
    _check_either_function(call)
    return _packed_results(call) if call.is_packed else _padded_results(call)


def backward_results(call: AttentionCall[Operand]) -> list[Operand]:
    """Checks a call of a backward operator, and returns the layouts of its GRADIENT_BUFFERS (problem.py)."""
    out, statistics = forward_results(call)
    # The kernels do not check these sizes, and would read out of bounds if they were wrong.
    pairs = (
        (call.out, out),
        (call.grad, out),
        (call.statistics, statistics),
        (call.statistics_grad, statistics),
    )
    suits = all(
        tensor is None or (tensor.dtype == expected.dtype and same_shape(tensor.shape, expected.shape))
        for tensor, expected in pairs
    )
    if not call.is_packed:  # Nothing but the mask, the sinks and the seeds may be broadcast.
        suits = (
            suits
            and all(len(tensor.shape) == 4 for tensor in (call.query, call.key, call.value))
            and same_shape(call.query.shape[:2], out.shape[:2])
            and same_shape(call.key.shape[:2], call.value.shape[:2])
            and same_shape(call.key.shape[:1], out.shape[:1])
        )
    if not suits:
        raise RuntimeError(f"redux::{call.function_name}: the backward's arguments do not suit each other")
    terms_shape = *statistics.shape[:-2], statistics.shape[-1]
    sink_terms = Operand.contiguous(terms_shape if call.sinks else [0], statistics.dtype, statistics.device)
    return [*(laid_out_as(tensor, tensor.shape) for tensor in (call.query, call.key, call.value)), sink_terms]
