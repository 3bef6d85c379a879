"""The adapter for `transformers`, which sends a model's attention to our kernels while `invariant` is on.

It also reports the models and calls that it cannot vouch for. Under `audit` alone it only reports. It never
imports `transformers` itself: the switch creates it once the program has.

    calls.py           keeps track of the call of a model that is running
    models.py          finds the parts of a model that we cannot vouch for
    formulas.py        finds out what a model's own attention function computes
    masks.py           builds a model's attention masks, and describes them for attention.py
    layout.py          that description
    padding.py         makes padding change nothing, also inside a row
    packing.py         keeps the sequences of a packed row apart
    attention.py       replaces the attention function
    attention_call.py  checks one call of it
    unpaged.py         computes such a call on our kernels
    paged.py           does so for `generate_batch`, whose cache lies in pages
    manager.py         sets up the manager of `generate_batch` for that
    layers.py          recognizes recurrent layers, and attention that is indexed or written by hand
    per_model.py       replaces functions in the files of the models that have those
    handwritten.py     keeps padding from changing such attention
    indexed.py         does so for attention that picks each query's best keys
    indexers.py        makes it pick the same ones among equals
    mixers.py          keeps track of the recurrent layer that is running
    tokens.py          tells it where padding and packed sequences lie
    recurrences.py     computes its convolution and its recurrence
    experts.py         keeps a mixture of experts in one precision
    processors.py      keeps `generate`'s logits processors from reading the padding
    triton_kernels.py  notices other packages' Triton kernels
    lazy.py            a tensor that is computed only if the model's own code uses it
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch_reduce_ops._core.swap import Swap, wrapped_attribute
from torch_reduce_ops._core.torch_private.eager import MODULE_CALL
from torch_reduce_ops._core.torch_private.lookup import optional

from ..notices import WATCH
from . import attention, calls, experts, manager, masks, mixers, padding, paged, per_model, processors

Wrap = Callable[[Any], Any]

_MAJOR_VERSION, _OLDEST_MINOR_VERSION = 5, 17
_REMEDY = "Install a version from 5.17 to 5.27"
_BATCHING = "generation.continuous_batching"

# Each key is an attribute of a module or a class of `transformers`, and its value wraps that attribute.
_WRAPS: dict[str, Wrap] = {
    "modeling_utils:AttentionInterface.get_interface": attention.replacing_attention,
    "masking_utils:AttentionMaskInterface.__getitem__": masks.replacing_masks,
    "masking_utils:sliding_window_causal_mask_function": padding.counting_tokens,
    "masking_utils:sliding_window_bidirectional_mask_function": padding.counting_tokens,
    "masking_utils:chunked_causal_mask_function": padding.counting_tokens,
    "cache_utils:DynamicSlidingWindowLayer.update": padding.keeping_the_window,
    "cache_utils:LinearAttentionLayer.update_conv_state": mixers.skipping_padding,
    "integrations.moe:ExpertsInterface.get_interface": experts.grouped_under_autocast,
    "generation.utils:GenerationMixin._get_logits_processor": processors.hiding_the_padding,
    # Under FSDP2 this counts the unfinished ranks by an all-reduce, which is exact in any order.
    "generation.utils:GenerationMixin._has_unfinished_sequences": WATCH.unnoticed(),
}
# These are for `generate_batch`, whose code changes often. Without them, other calls still keep the promise.
_BATCHING_WRAPS: dict[str, Wrap] = {
    f"{_BATCHING}.cache:PagedAttentionCache.update": paged.without_a_copy,
    f"{_BATCHING}.input_outputs:attn_mask_is_needed": manager.false_under_invariant,
    f"{_BATCHING}.input_outputs:ContinuousBatchingIOs.__init__": manager.staying_inside_invariant,
    f"{_BATCHING}.continuous_api:ContinuousMixin.init_continuous_batching": manager.noticing_autocast,
    f"{_BATCHING}.continuous_api:resolve_continuous_batching_config": manager.without_flash_decoding,
    f"{_BATCHING}.continuous_api:is_flash_attn_2_available": manager.false_under_invariant,
    f"{_BATCHING}.continuous_api:is_flash_attn_3_available": manager.false_under_invariant,
}


def _why_unknown(wraps: dict[str, Wrap]) -> str | None:
    """Returns why we cannot make these changes to the installed `transformers`, or None if we can."""
    version = sys.modules["transformers"].__version__
    major, minor = map(int, re.findall(r"\d+", version)[:2])
    if major != _MAJOR_VERSION or minor < _OLDEST_MINOR_VERSION:
        return f"we do not know the interfaces of transformers {version}. {_REMEDY}"
    for name in wraps:
        if optional(f"transformers.{name}") is None:
            return f"transformers {version} lacks {name.replace(':', '.')}. {_REMEDY}"
    return None


def _swap(name: str, wrap: Wrap) -> Swap:
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    return wrapped_attribute(optional(f"transformers.{module}:{owner}"), attribute, wrap)


class Adapter:
    """All the changes to `transformers`, which are made and undone together, as one `Swap` is."""

    def __init__(self) -> None:
        self._swaps: list[Swap] = []

    def _make_swaps(self) -> list[Swap]:
        why_unknown, why_no_batching = _why_unknown(_WRAPS), _why_unknown(_BATCHING_WRAPS)
        wraps = {} if why_unknown else _WRAPS | ({} if why_no_batching else _BATCHING_WRAPS)
        track = partial(calls.tracking_calls, why_unknown, why_no_batching)
        wraps[f"modeling_utils:PreTrainedModel.{MODULE_CALL}"] = track
        return [_swap(name, wrap) for name, wrap in wraps.items()]

    def set_active(self, is_active: bool) -> None:
        """Makes the changes, or undoes them. It may be interrupted, and called again."""
        if is_active and not self._swaps:
            calls.forget_models()
            self._swaps = self._make_swaps()
        for swap in self._swaps:
            swap.set_active(is_active)
        if not is_active:
            per_model.restore_files()
            self._swaps = []
