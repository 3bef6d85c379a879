"""Finds the sequences that are packed into one row, and keeps them from seeing each other.

`transformers` looks for them only in some models, and only in a call with neither a cache nor a mask. We look
in every call that has nothing cached yet.
"""

from __future__ import annotations

import itertools
import sys

import torch
from torch import Tensor

from .calls import ModelCall
from .layout import Layout, MaskOptions


def sequence_starts(call: ModelCall | None, options: MaskOptions, is_token: Tensor | None) -> Tensor | None:
    """Returns which queries start a sequence, or None if the call cannot be packed.

    `is_token` is False at padding. A row's first token need not be marked.
    """
    rows, length = options["batch_size"], options["q_length"]
    if call is None or options["kv_length"] != length or length == 1:
        return None
    if call.offsets is not None:
        slots = torch.arange(rows * length, device=call.offsets.device).view(rows, length)
        starts = (slots[..., None] == call.offsets).any(-1)
    elif call.positions is not None and call.positions.shape[1:] == (length,):
        starts = (call.positions == 0).expand(rows, length)
    else:
        return None
    starts = starts.to(options["device"])
    if is_token is None:
        return starts
    return starts & is_token[:, :length] & (is_token[:, :length].cumsum(-1) > 1)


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


def restarted_places(starts: Tensor, places: Tensor | None, is_token: Tensor | None) -> Tensor:
    """Returns places (padding.py) by which each sequence starts where its row's first token is.

    Chunked attention needs those, since it cuts a row into chunks from that token on.
    """
    if places is None:
        places = torch.arange(starts.shape[1], device=starts.device).expand(starts.shape)
    first_token = 0 if is_token is None else (is_token.cumsum(-1) == 0).sum(-1, keepdim=True)
    return places - torch.where(starts, places - first_token, 0).cummax(-1).values
