"""Makes padding change nothing, also where it lies inside a row, and notices the calls where it still would.

A *slot* is a column of the 2-D attention mask, and holds a token or padding. A *gap* is padding between two
tokens of a row, as when a cached prefix is shared by suffixes of different lengths. A gap does two kinds of
harm. It moves the later keys to other blocks of our kernels, so attention first puts the keys in an order
that closes it. And `transformers` measures windows in slots, so it pushes tokens out of the window and out of
the cache. So the slots are renumbered as though the gaps were not there, and windows are measured in those
*slot numbers*.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..values import may_read
from .calls import ModelCall, current_call, is_replacing, notice
from .layout import Layout, MaskOptions

_building = threading.local()


def notice_positions() -> None:
    notice(
        "transformers::position_ids",
        "the positions of this call count the padding. Pass position_ids=(mask.cumsum(-1) - 1).clamp(min=0), "
        "or use huggingface.log_probs. If the model takes no position_ids, pad on the right",
    )


def notice_gaps(cause: str) -> None:
    notice(
        "transformers::inner_padding",
        f"there is padding between two tokens of a row, and the model {cause}. Pad only at the ends of a row",
    )


def find_tokens(options: MaskOptions) -> Tensor | None:
    """Returns which slots hold tokens, or None if all are known to."""
    if (mask := options.get("attention_mask")) is None:
        return None
    masking = sys.modules["transformers.masking_utils"]
    is_token: Tensor = masking.prepare_padding_mask(mask, options["kv_length"], options["kv_offset"]).bool()
    return None if may_read(is_token) and is_token.all() else is_token


def _read_padding(
    call: ModelCall | None, options: MaskOptions, is_token: Tensor, inner_padding: Tensor, layout: Layout
) -> None:
    """Waits for the device to learn where the padding lies, and notices the calls that it would change."""
    slots = torch.arange(is_token.shape[-1], device=is_token.device)
    is_shifted = is_token & (is_token.cumsum(-1) <= slots)
    most_inner_padding = inner_padding[:, options["attention_mask"].shape[-1] - 1].max()
    facts = torch.stack([is_shifted.any(), (inner_padding * is_token).any(), most_inner_padding]).tolist()
    layout.is_shifted, layout.has_gaps = bool(facts[0]), bool(facts[1])
    if call is not None:
        call.has_gaps, call.inner_padding = layout.has_gaps, facts[2]
    length, window, first_key = options["q_length"], options.get("local_size"), options["kv_offset"]
    if layout.is_shifted and call is not None and call.positions is not None:
        queries, positions = slots[:length] + options["q_offset"], call.positions.to(slots.device)
        if positions.shape[-1] == length and (is_shifted[:, queries] & (positions == queries)).any():
            notice_positions()
    if layout.has_gaps and options.get("use_vmap"):
        notice_gaps("adds a rule of its own to the mask")
    if layout.has_gaps and window is not None and first_key > 0:
        cached = is_token[:, first_key : options["q_offset"]].sum(-1)
        if (is_token[:, :first_key].any(-1) & (cached < window - 1)).any():
            notice_gaps("has a sliding cache that has dropped tokens to keep padding, as a static one does")


def close_gaps(
    call: ModelCall | None, options: MaskOptions, is_token: Tensor, layout: Layout
) -> Tensor | None:
    """Fills in the layout of a padded mask. Returns the slot numbers, or None if there is no gap.

    Code that is compiled or captured cannot learn whether there is one, so it always closes them.
    """
    # For each slot, this is how much padding its row has had since its first token.
    inner_padding = ((is_token.cumsum(-1) > 0) & ~is_token).cumsum(-1)
    if may_read(is_token):
        _read_padding(call, options, is_token, inner_padding, layout)
        if not layout.has_gaps:
            return None
    elif call is not None:
        call.inner_padding = is_token.shape[-1]  # This bound keeps a sliding cache from dropping any token.
    keys = is_token[:, options["kv_offset"] : options["kv_offset"] + options["kv_length"]]
    layout.key_order = keys.to(torch.uint8).argsort(dim=-1, stable=True)  # The padding comes first.
    return torch.arange(is_token.shape[-1], device=is_token.device) - inner_padding


def build_with_slot_numbers(slot_numbers: Tensor | None, build: Callable[[], Any]) -> Any:
    """Returns the mask that `build` makes, with its windows measured in these slot numbers, if any."""
    _building.slot_numbers = slot_numbers
    try:
        return build()
    finally:
        _building.slot_numbers = None


def counting_tokens(make_window: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that returns a window's mask function, so that it obeys `build_with_slot_numbers`."""

    def make_renumbered_window(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        window = make_window(*args, **kwargs)

        def renumbered_window(row: Any, head: Any, query: Any, key: Any) -> Any:
            slot_numbers = getattr(_building, "slot_numbers", None)
            if slot_numbers is None:
                return window(row, head, query, key)
            return window(row, head, slot_numbers[row, query], slot_numbers[row, key])

        return renumbered_window

    return make_renumbered_window


def keeping_the_window(update: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the `update` of a sliding cache, so that it keeps one more slot for each slot of inner padding.

    The cache counts on being full once it has seen enough slots, so it grows only by those that it is given.
    """

    def widen_and_update(layer: Any, key_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        call = current_call()
        if call is not None and call.inner_padding and is_replacing():
            layer.window_in_tokens = getattr(layer, "window_in_tokens", layer.sliding_window)
            missing = layer.window_in_tokens + call.inner_padding - layer.sliding_window
            layer.sliding_window += max(0, min(missing, key_states.shape[-2]))
        return update(layer, key_states, *args, **kwargs)

    return widen_and_update
