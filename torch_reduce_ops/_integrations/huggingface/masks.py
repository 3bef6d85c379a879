"""Builds a model's attention masks, and attaches to each a `Layout`, which attention reads.

`transformers` describes a mask by a *mask function* of the row, the head, the query and the key, and by the
2-D mask of padding. We let it build its dense mask from those, with two corrections: packed sequences never
see each other (packing.py), and padding takes no room in a window (padding.py). If the mask is only causal,
windowed or packed, it is lazy, and is usually never built.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.covers import Function

from ..values import may_read
from . import packing, padding
from .calls import current_call, is_replacing
from .layout import Layout, MaskOptions, with_layout
from .lazy import lazy_tensor

_BUILDERS = "sdpa_mask", "eager_mask", "flash_attention_mask", "flex_attention_mask"
_CAUSAL, _WINDOW, _PACKED = "causal_mask_function", "sliding_window_overlay", "packed_sequence_mask_function"
# Later versions of `transformers` have this function, which counts a packed sequence's chunks from its start.
_RESTARTING = "remap_positions_for_packed_sequence"
# Each of these makes a mask function that only combines others. The value is the variable that holds those.
_COMBINERS = {"and_masks": "mask_functions", "counting_tokens": "window", _RESTARTING: "mask_function"}


def _masking() -> Any:
    return sys.modules["transformers.masking_utils"]


def _parts_of(mask_function: Function) -> dict[str, Any]:
    """Takes a conjunction of mask functions apart. Returns each part's variables, by its maker's name."""
    maker = getattr(mask_function, "__qualname__", "").partition(".")[0]
    cells = getattr(mask_function, "__closure__", None)
    if not cells:
        return {maker: {}}
    names = mask_function.__code__.co_freevars
    variables = {name: cell.cell_contents for name, cell in zip(names, cells, strict=True)}
    if maker not in _COMBINERS:
        return {maker: variables}
    inner = variables[_COMBINERS[maker]]
    parts = [_parts_of(part) for part in (inner if isinstance(inner, tuple) else [inner])]
    merged = {name: part[name] for part in parts for name in part}
    # Two parts from one maker, such as two windows, would hide each other here. That counts as unknown.
    return merged if len(merged) == sum(map(len, parts)) else {"repeated": {}}


def _describe(options: MaskOptions, starts: Tensor | None, layout: Layout) -> bool:
    """Fills in the layout of a mask with no padding. Returns whether the layout then says all there is."""
    parts = _parts_of(options["mask_function"])
    if _CAUSAL not in parts or not parts.keys() <= {_CAUSAL, _WINDOW, _PACKED}:
        return False
    if options["q_offset"] + options["q_length"] != options["kv_offset"] + options["kv_length"]:
        return False  # A static cache has empty slots at its end.
    if _WINDOW in parts:
        layout.window = parts[_WINDOW]["sliding_window"] - 1
    if _PACKED in parts:
        sequences = parts[_PACKED]["packed_sequence_mask"]
        found = sequences.diff(prepend=sequences[:, :1]) != 0
        starts = found if starts is None else starts | found
    if starts is not None:
        packing.describe_sequences(starts, layout)
    return True


def outgrows_the_cache(config: Any, keys: int) -> bool:
    """Whether a cache would drop some of this many keys in every layer, going by the model's config."""
    window = None if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)
    return bool(window and keys > window)


def _misses_window(options: MaskOptions) -> bool:
    """Whether a mask has no window, though the model's cache has dropped keys by now, or would have."""
    has_window = options.get("local_size") is not None or options.get("use_vmap")
    has_slid = options["kv_offset"] > 0 or outgrows_the_cache(options.get("config"), options["kv_length"])
    return has_slid and not has_window


def _needs_restarted_chunks(options: MaskOptions, is_readable: bool) -> bool:
    """Whether a packed mask is cut into chunks, which `transformers` counts from the start of the row."""
    chunk = getattr(options.get("config"), "attention_chunk_size", None)
    if chunk is None or options.get("local_size") != chunk:
        return False
    return not hasattr(_masking(), _RESTARTING) or (
        is_readable and _PACKED not in _parts_of(options["mask_function"])
    )


def _lazy_mask(builder: Function, options: MaskOptions, layout: Layout) -> Tensor:
    shape = options["batch_size"], 1, options["q_length"], options["kv_length"]
    dtype = options.get("dtype", torch.float32) if builder is _masking().eager_mask else torch.bool
    build = partial(builder, **{**options, "allow_is_causal_skip": False})
    return lazy_tensor(shape, dtype, options["device"], lambda: with_layout(layout, build()))


def _build_mask(original: Function, **given: Any) -> Any:
    """Stands in for one of `transformers`' builders. Flash and flex attention get the mask of `sdpa`."""
    masking, call, layout = _masking(), current_call(), Layout()
    defaults = {"q_offset": 0, "kv_offset": 0, "mask_function": masking.causal_mask_function, "device": "cpu"}
    options = {**defaults, **given}
    # This empty tensor tells whether the host may wait for the device, and gives the device its index.
    on_device = torch.empty(0, device=options["device"])
    is_readable, is_causal = may_read(on_device), "allow_is_bidirectional_skip" not in options
    layout.misses_window = is_causal and _misses_window(options)

    is_token = padding.find_tokens(options)
    slot_numbers = None if is_token is None else padding.close_gaps(call, options, is_token, layout)
    # An encoder that is given a padding mask may restart its positions inside one sequence, as in a pair of
    # translations. Only flash attention takes those for two.
    is_flash = original is masking.flash_attention_mask
    is_text_self_attention = call is not None and call.takes_tokens and not call.attends_across
    may_be_packed = is_causal or (
        is_text_self_attention and (is_flash or options.get("attention_mask") is None)
    )
    starts = packing.sequence_starts(call, options, is_token) if may_be_packed else None
    is_described = (
        call is not None and is_readable and is_token is None and _describe(options, starts, layout)
    )
    if call is not None:
        call.mask_device, call.layout = on_device.device, layout
        call.check_length(layout.longest or options["kv_offset"] + options["kv_length"])
    if not is_replacing():
        return with_layout(layout, original(**given))

    if starts is not None:
        if _needs_restarted_chunks(options, is_readable):
            slot_numbers = packing.restarted_slot_numbers(starts, slot_numbers, is_token)
        options = packing.keeping_apart(options, starts)
    builder = masking.eager_mask if original is masking.eager_mask else masking.sdpa_mask
    # `sdpa_mask` returns None for a plain causal call, so a lazy mask would save nothing there.
    needs_no_mask = (
        options["q_length"] in (1, options["kv_length"]) and layout.window < 0 and not layout.longest
    )
    if is_described and (builder is masking.eager_mask or not needs_no_mask):
        return with_layout(layout, _lazy_mask(builder, options, layout))
    return with_layout(layout, padding.build_with_slot_numbers(slot_numbers, partial(builder, **options)))


def replacing_masks(look_up: Function) -> Function:
    """Wraps the lookup in `transformers`' registry of the functions that build masks."""

    def look_up_ours(registry: Any, implementation: str) -> Any:
        original = look_up(registry, implementation)
        is_known = any(original is getattr(_masking(), name) for name in _BUILDERS)
        return partial(_build_mask, original) if is_known else original

    return look_up_ours
