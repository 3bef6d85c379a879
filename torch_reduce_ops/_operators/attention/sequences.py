"""Where packed sequences lie: their description for a backend, and the check of their offsets and pages."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.planner import Planner

from .call import AttentionCall
from .problem import INDEX_BUFFERS, Sequences

_OP = "redux::varlen_attn"


def index_operands(call: AttentionCall[Operand]) -> list[Operand | None]:
    """Returns the call's tensors that stand for INDEX_BUFFERS. A page table replaces the keys' offsets."""
    return [call.cu_seq_q, None if call.block_table else call.cu_seq_k, call.seqused_k, call.block_table]


def describe_packed(
    planner: Planner, call: AttentionCall[Operand]
) -> tuple[Sequences, dict[str, Operand | None]]:
    """Returns a packed call's Sequences, and its index tensors, made contiguous and given one dtype."""
    assert call.cu_seq_q
    operands = dict(zip(INDEX_BUFFERS, index_operands(call), strict=True))
    has_int64 = any(operand.dtype == torch.int64 for operand in operands.values() if operand)
    element = torch.int64 if has_int64 else torch.int32
    for name, operand in operands.items():
        if operand and not (operand.dtype == element and operand.dense_in(range(len(operand.shape))[::-1])):
            operands[name] = planner.copy_of(operand, element)

    queries, keys = call.query.shape[0], math.prod(call.key.shape[:-2])
    page_size, table_width = (call.key.shape[1], call.block_table.shape[1]) if call.block_table else (0, 0)
    room_for_keys = min(page_size * table_width, 1 << 30) if call.block_table else keys
    limits = min(call.max_q, queries), min(call.max_k, room_for_keys)
    number = call.cu_seq_q.shape[0] - 1
    return Sequences(number, True, queries, keys, *limits, element, page_size, table_width), operands


def _lengths_between(offsets: Tensor, name: str, rows: int) -> Tensor:
    if (offsets[1:] < offsets[:-1]).any():
        raise RuntimeError(f"{_OP}: {name} must not decrease")
    first, last = int(offsets[0]), int(offsets[-1])
    if first < 0 or last > rows:
        raise IndexError(f"{_OP}: {name} runs from {first} to {last}, but its tensor has {rows} tokens")
    return offsets.diff()


def _check_longest(lengths: Tensor, rows: str, limit_name: str, limit: int) -> None:
    if (lengths > limit).any():
        raise RuntimeError(f"{_OP}: a sequence has {int(lengths.max())} {rows}, but {limit_name} is {limit}")


def check_index_values(
    sequences: Sequences,
    query_offsets: Tensor,
    key_offsets: Tensor | None,
    key_lengths: Tensor | None,
    page_table: Tensor | None,
) -> None:
    """Raises if an offset, a length or a page would make a kernel read outside a tensor, or skip a row."""
    query_lengths = _lengths_between(query_offsets, "cu_seq_q", sequences.queries)
    _check_longest(query_lengths, "queries", "max_q", sequences.most_queries)
    if key_offsets is None:
        room = query_offsets.new_full((), sequences.page_size * sequences.table_width, dtype=torch.int64)
    else:
        room = _lengths_between(key_offsets, "cu_seq_k", sequences.keys)
    if key_lengths is None:
        key_lengths = room
    elif ((key_lengths < 0) | (key_lengths.long() > room)).any():
        raise IndexError(f"{_OP}: seqused_k is negative, or more than its sequence has room for")
    _check_longest(key_lengths, "keys", "max_k", sequences.most_keys)
    if page_table is not None:
        pages = sequences.keys // sequences.page_size
        first_keys = torch.arange(sequences.table_width, device=page_table.device) * sequences.page_size
        is_bad = (first_keys < key_lengths[:, None]) & ((page_table < 0) | (page_table >= pages))
        if is_bad.any():
            raise IndexError(f"{_OP}: page {int(page_table[is_bad][0])} is not in the pool of {pages} pages")
