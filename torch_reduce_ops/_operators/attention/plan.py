"""Reduces an attention call to an `AttentionProblem`, whose tensors all have four dims.

It works on Operands, which are tensors' layouts without their data. It adds steps that copy the tensors which
a kernel cannot read directly. `planner.solve` then hands the problem to a backend.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, collapse
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.planner import Planner

from . import dropout
from .call import AttentionCall, heads_of, key_heads_of, scale_of
from .problem import BACKWARD_BUFFERS, Attention, AttentionProblem, Sequences, Strides, Visibility, Weighting
from .sequences import check_index_values, describe_packed, index_operands

_KEY_ROWS = "key", "value", "key_grad", "value_grad"
_ROWS = "query", "out", "grad", "query_grad", *_KEY_ROWS  # The tensors with a row for each query or key.
_STATISTICS = "statistics", "statistics_grad"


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


def _padded_views(
    planner: Planner, call: AttentionCall[Operand], tensors: Mapping[str, Operand]
) -> dict[str, Operand]:
    """Returns the tensors of a padded batch in four dims."""
    batch, heads = tensors["out"].shape[:-3], heads_of(tensors["out"].shape)
    # The mask stays broadcast over its heads, queries and keys.
    wanted_heads = dict.fromkeys(_KEY_ROWS, key_heads_of(call, heads))
    if call.attn_mask:
        wanted_heads["mask"] = heads_of(call.attn_mask.shape)
    return {
        name: _in_four_dims(planner, tensor, batch, wanted_heads.get(name, heads))
        for name, tensor in tensors.items()
    }


def _packed_views(tensors: Mapping[str, Operand]) -> dict[str, Operand]:
    """Returns packed tensors in four dims, with the heads before the rows."""
    views = {}
    for name, tensor in tensors.items():
        view = tensor.expand((1, *tensor.shape)[-4:])  # Only a pool of pages has four dims already.
        views[name] = view.permute((0, 2, 1, 3)) if name in _ROWS else view
    return views


def _visibility(call: AttentionCall[Operand], sequences: Sequences, mask: Operand | None) -> Visibility:
    """Returns the call's Visibility. Its window is never wider than needed, so kernels can add in 32 bits."""
    widest_left, widest_right = sequences.most_keys, max(sequences.most_queries - 1, 0)
    return Visibility(
        call.is_causal,
        left=widest_left if call.left < 0 else min(call.left, widest_left),
        right=widest_right if call.right < 0 else min(call.right, widest_right),
        mask_element=mask.dtype if mask and mask.dtype != torch.bool else torch.uint8,
        mask_column_stride=_broadcasting_strides(mask)[3] if mask else 0,
    )


def _attention(
    call: AttentionCall[Operand], sequences: Sequences, tensors: Mapping[str, Operand]
) -> Attention:
    """Returns the sizes, options and strides. `tensors` has the four-dim inputs and results by name."""
    query, value = tensors["query"], tensors["value"]
    weighting = Weighting(
        float(scale_of(call)),
        float(call.softcap or 0),
        tensors["sinks"].dtype if call.sinks else torch.float32,
        dropout.threshold(call.dropout_p),
        dropout.factor(call.dropout_p),
    )
    strides: Any = {name: Strides(*_broadcasting_strides(tensor)[:3]) for name, tensor in tensors.items()}
    return Attention(
        query.dtype,
        heads=query.shape[1],
        group_size=query.shape[1] // value.shape[1],
        head_size=query.shape[3],
        value_size=value.shape[3],
        sequences=sequences,
        visibility=_visibility(call, sequences, tensors.get("mask")),
        weighting=weighting,
        backward=call.grad is not None,
        **strides,
    )


def _is_aligned(attention: Attention, tensors: Mapping[str, Operand]) -> bool:
    strides = itertools.chain(*(getattr(attention, name) for name in _ROWS))
    alignment_bytes = (
        math.gcd(attention.head_size, attention.value_size, *strides) * attention.element.itemsize
    )
    is_shifted = any(tensor.misalignment for name, tensor in tensors.items() if name in _ROWS)
    return alignment_bytes % VECTOR_BYTES == 0 and not is_shifted


def _named_tensors(
    planner: Planner, call: AttentionCall[Operand], results: Sequence[Operand]
) -> dict[str, Operand]:
    """Returns the call's tensors under the names of their buffers (problem.py).

    It leaves out the sink terms, and the tensors that say where packed sequences lie. The sinks and the seeds
    get two more dims of size 1, so that their heads line up with those of the other tensors.
    """
    tensors = {name: getattr(call, name, None) for name in (*_ROWS, *_STATISTICS)}
    tensors |= {result.buffer: result for result in results if result.buffer != "sink_terms"}
    sinks = call.sinks
    if sinks and sinks.dtype not in (torch.float32, call.query.dtype):
        sinks = planner.copy_of(sinks, widened(call.query.dtype))
    for name, tensor in (("sinks", sinks), ("seeds", call.seeds)):
        tensors[name] = tensor and tensor.as_strided((*tensor.shape, 1, 1), (*tensor.strides, 0, 0))
    return {name: tensor for name, tensor in {**tensors, "mask": call.attn_mask}.items() if tensor}


def plan_attention(planner: Planner, call: AttentionCall[Operand], results: Sequence[Operand]) -> None:
    """Adds the steps of a forward or a backward call."""
    if math.prod((call.statistics or results[1]).shape) == 0:  # There are no queries.
        for result in results:
            planner.fill(result, 0)
        return
    tensors = _named_tensors(planner, call, results)
    buffers: dict[str, Operand | None] = dict.fromkeys(BACKWARD_BUFFERS)
    if call.is_packed:
        tensors = _packed_views(tensors)
        sequences, index_tensors = describe_packed(planner, call)
        buffers |= index_tensors
    else:
        tensors = _padded_views(planner, call, tensors)
        batch, queries, keys = tensors["query"].shape[0], tensors["query"].shape[2], tensors["key"].shape[2]
        sequences = Sequences(batch, False, queries, keys, most_queries=queries, most_keys=keys)
    for name, tensor in tensors.items():
        if name != "mask" and tensor.shape[-1] > 1 and tensor.strides[-1] != 1:  # Results never need this.
            tensors[name] = planner.copy_of(tensor)
    buffers |= tensors
    if call.grad and call.sinks:
        buffers["sink_terms"] = results[-1]

    attention = _attention(call, sequences, tensors)
    present = tuple(name for name, buffer in buffers.items() if buffer)
    problem = AttentionProblem(
        planner.device, attention, _is_aligned(attention, tensors), present, has_left_limit=call.left >= 0
    )
    planner.solve(problem, **buffers)
    # A check on the host would wait for a GPU, so Triton's kernel asserts on the device instead.
    checks_on_host = planner.device.type == "cpu" or planner.selector.backend_for(problem) == "reference"
    if call.is_packed and checks_on_host:
        planner.add_check(partial(check_index_values, sequences), *index_operands(call))
