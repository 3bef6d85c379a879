"""Makes padding and packing change nothing in *indexed* attention, such as DeepSeek-V3.2's.

Such a layer scores the earlier tokens, and builds a mask that shows each query only the best of them. So it
is given no ordinary mask, but *counts*: for each slot, how many tokens its row has had so far. The counts
start with one entry more, and with a negative one for each slot that a static cache has not used yet. For
packed sequences they have no batch dim, and jump where a sequence starts.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.covers import Function

from ..values import may_read
from . import packing, padding
from .calls import ModelCall, current_call, is_replacing, notice
from .layout import Layout, MaskOptions, layout_of, with_layout

_running = threading.local()


def _find_tokens(counts: Tensor) -> Tensor | None:
    """Returns which slots hold tokens, or None if all are known to."""
    last = counts.shape[1] - 1
    is_token = (
        counts[:, (torch.arange(last + 1, device=counts.device) - counts[0, 0]).clamp(max=last)].diff() > 0
    )
    return None if may_read(is_token) and is_token.all() else is_token


def _packed_counts(layer: Any, hidden_states: Tensor, starts: Tensor, is_padded: bool) -> Tensor | None:
    """Returns the counts that keep packed sequences apart. `transformers` has those only for one full row."""
    if not may_read(starts):
        risk = "compiled code cannot tell whether this row is packed. Pass cu_seq_lens_q, or no position_ids"
        notice("transformers::packing", risk)
        return None
    if is_padded or len(starts) > 1:
        risk = "this model keeps packed sequences apart only in one row. Join the rows, without their padding"
        notice("transformers::packing", risk)
        return None
    sequences = Layout()
    packing.describe_sequences(starts, sequences)
    create = sys.modules["transformers.masking_utils"].create_compression_mask
    counts: Tensor = create(layer.config, hidden_states, None, cu_seq_lens_q=sequences.offsets)
    return counts


def _describe(call: ModelCall | None, layer: Any, hidden_states: Tensor, counts: Tensor) -> Layout:
    layout, (rows, length) = Layout(), hidden_states.shape[:2]
    is_packed = counts.dim() == 1
    keys, is_token = (length, None) if is_packed else (counts.shape[1] - 1, _find_tokens(counts))
    options: MaskOptions = {"batch_size": rows, "q_length": length, "kv_length": keys, "kv_offset": 0}
    options |= {"device": counts.device, "attention_mask": is_token}
    options["q_offset"] = 0 if is_packed else counts[0, 0] + keys - length
    if is_token is not None:
        padding.close_gaps(call, options, is_token, layout)
    starts = packing.sequence_starts(call, options, is_token)
    if starts is not None and not is_packed:
        layout.packed_counts = _packed_counts(layer, hidden_states, starts, is_token is not None)
    if call is not None:
        call.check_length(keys)
    return layout


def tracking(original: Function) -> Function:
    """Wraps the method through which such a class of layers is called. Some of its layers may be ordinary."""

    def call_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
        counts, call = kwargs.get("attention_mask"), current_call()
        hidden_states = args[0] if args else kwargs["hidden_states"]
        if call is not None:
            call.mask_device = hidden_states.device
        if not isinstance(counts, Tensor) or counts.dim() > 2:
            return original(layer, *args, **kwargs)
        # The layout stays with the counts, for the other layers and for activation checkpointing.
        layout = _running.layout = layout_of(counts) or _describe(call, layer, hidden_states, counts)
        with_layout(layout, counts)
        if layout.packed_counts is not None and is_replacing():
            kwargs["attention_mask"] = layout.packed_counts
        try:
            return original(layer, *args, **kwargs)
        finally:
            _running.layout = None

    return call_layer


def describing_masks(original: Function) -> Function:
    """Wraps the function with which such a layer turns its best keys into a mask."""

    def build_mask(*args: Any, **kwargs: Any) -> Any:
        mask, layout = original(*args, **kwargs), getattr(_running, "layout", None)
        return mask if layout is None else with_layout(layout, mask)

    return build_mask
