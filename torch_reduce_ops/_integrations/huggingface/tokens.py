"""`Tokens`, which tells a recurrent layer where its rows' padding and packed sequences lie.

`transformers` only zeroes the padding before such a layer. That is enough on the left of a row, but padding
elsewhere still ages the layer's state and takes room in its convolution, and packed sequences share both.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._runtime.covers import Function

from ..values import may_read
from . import packing
from .calls import current_call, is_replacing
from .layout import Layout, layout_of, with_layout


class Slots(NamedTuple):
    """Lays all the rows' tokens end to end without their padding, and with zeros before each sequence."""

    of_columns: Tensor  # The slot of each column of each row, flattened. Padding has some other slot.
    sources: Tensor  # The index, in that flattened order, of what each slot holds.
    is_zero: Tensor  # Which slots hold no token.


class Tokens:
    """Both tensors have the shape (rows, the call's columns), and either may be None."""

    def __init__(self, is_token: Tensor | None, starts: Tensor | None) -> None:
        self.is_token, self.starts = is_token, starts
        self._slots: dict[tuple[int, int, torch.device], Slots] = {}  # All the layers share these.

    def with_earlier_columns(self, shape: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns both tensors for rows that begin with some more columns, which come from a cache."""

        def widened(flags: Tensor | None, earlier: bool) -> Tensor:
            if flags is None:
                return torch.full(shape, earlier, device=device)
            return torch.nn.functional.pad(flags.to(device), (shape[1] - flags.shape[1], 0), value=earlier)

        return widened(self.is_token, True), widened(self.starts, False)

    def slots(self, shape: tuple[int, int], zeros: int, device: torch.device) -> Slots:
        if torch.compiler.is_compiling() or (shape[1], zeros, device) not in self._slots:
            is_token, starts = self.with_earlier_columns(shape, device)
            starts = starts | (torch.arange(shape[1], device=device) == 0)
            of_columns = (is_token + zeros * starts).flatten().cumsum(0) - 1
            most = shape[0] * (shape[1] + zeros * (1 if self.starts is None else shape[1]))
            count = int(of_columns[-1]) + 1 if self.starts is not None and may_read(starts) else most
            numbers = torch.arange(1, len(of_columns) + 1, device=device) * is_token.flatten()
            held = numbers.new_zeros(count).index_add(0, of_columns.clamp(min=0), numbers)
            slots = Slots(of_columns.clamp(min=0), (held - 1).clamp(min=0), held == 0)
            if torch.compiler.is_compiling():
                return slots
            self._slots[shape[1], zeros, device] = slots
        return self._slots[shape[1], zeros, device]


def describing_tokens(original: Function) -> Function:
    """Wraps the function that makes the mask for a model's recurrent layers, to attach `Tokens` to it.

    They travel with the mask, since activation checkpointing runs a layer again after the model's call.
    """

    def make_mask(config: Any, inputs_embeds: Tensor, attention_mask: Any, *args: Any, **others: Any) -> Any:
        mask, call = original(config, inputs_embeds, attention_mask, *args, **others), current_call()
        cache = args[0] if args else others.get("cache", others.get("past_key_values"))
        (rows, length), device = inputs_embeds.shape[:2], inputs_embeds.device
        is_token = starts = None
        if isinstance(attention_mask, Tensor) and attention_mask.dim() == 2:
            is_token = attention_mask[:, -length:].to(device, torch.bool)
            is_token = None if may_read(is_token) and is_token.all() else is_token
        if length > 1 and (cache is None or not cache.has_previous_state()):
            options = {"batch_size": rows, "q_length": length, "kv_length": length, "device": device}
            starts = packing.sequence_starts(call, options, is_token)
        if call is not None:
            call.mask_device = device
        if not is_replacing() or (is_token is None and starts is None):
            return mask
        layout = Layout()
        layout.tokens = Tokens(is_token, starts)
        if call is not None:
            call.tokens = layout.tokens
        return with_layout(
            layout,
            torch.ones(rows, length, dtype=torch.bool, device=device)
            if is_token is None
            else is_token.clone(),
        )

    return make_mask


def tokens_of(mask: Any, sequence_numbers: Tensor | None) -> Tokens | None:
    """Returns a layer's `Tokens` from its arguments, or None if each row is one whole sequence."""
    layout, call = layout_of(mask), current_call()
    # A mask that has been moved to another device has lost its layout.
    tokens: Tokens | None = layout.tokens if layout else None if call is None or mask is None else call.tokens
    if tokens is None and isinstance(mask, Tensor) and mask.dim() == 2:
        tokens = Tokens(mask.bool(), None)
    if sequence_numbers is not None and (tokens is None or tokens.starts is None):
        starts = sequence_numbers.diff(prepend=sequence_numbers[:, :1]) != 0
        tokens = Tokens(None if tokens is None else tokens.is_token, starts)
    return tokens
