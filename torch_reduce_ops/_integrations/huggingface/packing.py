"""Finds the sequences that are packed into one row, and keeps them from seeing each other.

`transformers` looks for them only in some models, and only in a call with neither a cache nor a mask. We look
in every call that has nothing cached yet.
"""

from __future__ import annotations

import itertools
import sys

import torch
from torch import Tensor

from ..values import may_read
from .calls import ModelCall, notice
from .layout import Layout, MaskOptions


def _restarts(positions: Tensor, is_token: Tensor | None) -> Tensor:
    """Returns which tokens have their row's lowest position. That is flash attention's rule too."""
    if is_token is not None:
        positions = positions.masked_fill(~is_token, torch.iinfo(torch.int32).max)
    return positions == positions.amin(-1, keepdim=True)


def _follows_a_token(is_token: Tensor) -> Tensor:
    """Returns which slots hold a token that is not the first of its row."""
    return is_token & (is_token.cumsum(-1) > 1)


def _check_cached_call(positions: Tensor, options: MaskOptions, is_token: Tensor | None) -> None:
    """Notices a sequence that starts after another in a row whose keys are cached."""
    slots = torch.arange(options["q_length"], device=options["device"]) + options["q_offset"]
    follows_a_token = slots > 0 if is_token is None else _follows_a_token(is_token)[:, slots]
    if ((positions.to(slots.device) == 0) & follows_a_token).any():
        risk = (
            "its sequences see each other through the cache. Pass use_cache=False, or give each its own row"
        )
        notice("transformers::packing", risk)


def sequence_starts(call: ModelCall | None, options: MaskOptions, is_token: Tensor | None) -> Tensor | None:
    """Returns which queries start a sequence, or None if none does or we cannot keep them apart.

    `is_token` is False at padding. A row's first token need not be marked.
    """
    rows, length, device = options["batch_size"], options["q_length"], options["device"]
    if call is None or length == 1:
        return None
    positions = (
        call.positions if call.positions is not None and call.positions.shape[1:] == (length,) else None
    )
    if options["kv_length"] != length:
        if positions is not None and may_read(positions):
            _check_cached_call(positions, options, is_token)
        return None
    is_token = None if is_token is None else is_token[:, :length]
    if call.offsets is not None:
        slots = torch.arange(rows * length, device=device).view(rows, length)
        starts = (slots[..., None] == call.offsets.to(device)).any(-1)
    elif positions is not None:
        starts = _restarts(positions.to(device).expand(rows, length), is_token)
    else:
        return None
    starts = starts if is_token is None else starts & _follows_a_token(is_token)
    if may_read(starts) and not starts[:, 1:].any():
        return None
    if call.takes_tokens and call.positions is None:
        notice("transformers::packing", "its positions do not restart with each sequence. Pass position_ids")
    return starts


def describe_sequences(starts: Tensor, layout: Layout) -> None:
    """Gives the layout the offsets that `varlen_attn` takes. This waits for the device."""
    is_first = torch.arange(starts.shape[1], device=starts.device) == 0
    offsets = [*(starts | is_first).flatten().nonzero().flatten().tolist(), starts.numel()]
    layout.offsets = torch.tensor(offsets, dtype=torch.int32, device=starts.device)
    layout.longest = max(end - start for start, end in itertools.pairwise(offsets))


def keeping_apart(options: MaskOptions, starts: Tensor) -> MaskOptions:
    """Returns the options of a dense mask in which packed sequences do not see each other."""
    masking = sys.modules["transformers.masking_utils"]
    apart = masking.packed_sequence_mask_function(starts.cumsum(-1))
    skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return {**options, **skips, "mask_function": masking.and_masks(options["mask_function"], apart)}


def restarted_slot_numbers(starts: Tensor, slot_numbers: Tensor | None, is_token: Tensor | None) -> Tensor:
    """Renumbers the slots, so that each packed sequence starts at the number of its row's first token.

    Chunked attention cuts a row into chunks from that token on. With these numbers, it cuts each sequence as
    it would alone. `slot_numbers` holds the numbers that close the row's gaps (padding.py), if it has any.
    """
    if slot_numbers is None:
        slot_numbers = torch.arange(starts.shape[1], device=starts.device).expand(starts.shape)
    first_token = 0 if is_token is None else (is_token.cumsum(-1) == 0).sum(-1, keepdim=True)
    return slot_numbers - torch.where(starts, slot_numbers - first_token, 0).cummax(-1).values
