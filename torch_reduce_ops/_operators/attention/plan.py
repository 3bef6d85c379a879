"""Reduces an attention call of any rank to an `AttentionProblem`, whose tensors all have four dims.

It works on Operands, which are tensors' layouts without their data. It adds steps that copy the tensors which
a kernel cannot read directly. `planner.solve` then hands the problem to a backend.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_reduce_ops._core.geometry import VECTOR_BYTES, collapse
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.planner import Planner

from .problem import Attention, AttentionProblem, Strides
from .shapes import AttentionCall, heads_of, key_heads_of, scale_of


def _in_four_dims(planner: Planner, operand: Operand, batch: Sequence[int], heads: int) -> Operand:
    """Returns the operand broadcast to `batch` and `heads`, with its batch dims merged into one.

    The result is a view, unless the batch dims do not merge, or each head must be repeated.
    """
    if len(batch) == 1 and operand.shape[:-2] == (*batch, heads):
        return operand
    own_heads = heads_of(operand.shape)
    rows, columns = (1, 1, *operand.shape)[-2:]  # A mask may have fewer than two dims.
    if own_heads not in (1, heads):
        # Repeat each head, as `repeat_interleave` would, by copying a view that has a new dim of stride 0.
        own_batch, strides = operand.shape[:-3], (*operand.strides[:-2], 0, *operand.strides[-2:])
        repeated = operand.as_strided((*own_batch, own_heads, heads // own_heads, rows, columns), strides)
        operand = planner.copy_of(repeated).view(*own_batch, heads, rows, columns)
    operand, shape = operand.expand((*batch, heads, rows, columns)), (math.prod(batch), heads, rows, columns)
    batch_dims = collapse(zip(batch, operand.strides, strict=False)) or [(1, 0)]
    if len(batch_dims) > 1:
        return planner.copy_of(operand).view(*shape)
    ((_, batch_stride),) = batch_dims
    return operand.as_strided(shape, (batch_stride, *operand.strides[-3:]))


def _broadcasting_strides(operand: Operand) -> list[int]:
    """Returns the strides, with 0 for each dim of one element."""
    return [stride if size > 1 else 0 for size, stride in zip(operand.shape, operand.strides, strict=True)]


def _problem(
    call: AttentionCall[Any], tensors: Mapping[str, Operand], mask: Operand | None
) -> AttentionProblem:
    """Returns the problem. `tensors` has the four-dim inputs and results by name, except for the mask."""
    query, value = tensors["query"], tensors["value"]
    (batch, heads, queries, head_size), (_, key_heads, keys, value_size) = query.shape, value.shape
    strides: Any = {name: Strides(*_broadcasting_strides(tensor)[:3]) for name, tensor in tensors.items()}
    vector = VECTOR_BYTES // query.dtype.itemsize
    alignment = math.gcd(head_size, value_size, *itertools.chain(*strides.values()))
    aligned = alignment % vector == 0 and not any(tensor.misalignment for tensor in tensors.values())

    mask_element, mask_column_stride = torch.uint8, 0
    if mask:
        *mask_strides, mask_column_stride = _broadcasting_strides(mask)
        strides["mask"] = Strides(*mask_strides)
        mask_element = torch.uint8 if mask.dtype == torch.bool else mask.dtype
    sizes = batch, heads, heads // key_heads, queries, keys, head_size, value_size
    causal_offset, is_backward = 1 if call.is_causal else keys, call.grad is not None
    options = causal_offset, float(scale_of(call)), mask_element, mask_column_stride, is_backward
    attention = Attention(query.dtype, *sizes, *options, **strides)
    return AttentionProblem(query.device, attention, aligned, has_mask=mask is not None)


def plan_attention(planner: Planner, call: AttentionCall[Operand], results: Sequence[Operand]) -> None:
    """Adds the steps of a forward or a backward call."""
    out = call.result or results[0]
    if math.prod(out.shape) == 0 or call.key.shape[-2] == 0:  # A query that sees no key gives zeros.
        for result in results:
            planner.fill(result, 0)
        return
    tensors, mask = {"query": call.query, "key": call.key, "value": call.value, "out": out}, call.attn_mask
    if call.grad:  # The backward operator's tensors have four dims already.
        tensors |= {"grad": call.grad, **{result.buffer: result for result in results}}
    else:
        batch, heads = out.shape[:-3], heads_of(out.shape)
        key_heads = key_heads_of(call, heads)
        for name, tensor in tensors.items():
            wanted_heads = key_heads if name in ("key", "value") else heads
            tensors[name] = _in_four_dims(planner, tensor, batch, wanted_heads)
        # The mask stays broadcast over its heads, queries and keys.
        mask = mask and _in_four_dims(planner, mask, batch, heads_of(mask.shape))
    for name, tensor in tensors.items():
        if tensor.shape[-1] > 1 and tensor.strides[-1] != 1:  # Results never need this copy.
            tensors[name] = planner.copy_of(tensor)
    planner.solve(_problem(call, tensors, mask), **tensors, mask=mask)
