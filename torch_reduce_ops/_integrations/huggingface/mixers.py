"""Sends a model's recurrent layers to the functions of recurrences.py.

A *mixer* is a layer that mixes its tokens by a causal convolution, and usually a recurrence after it. There
is no registry for those. A mixer calls functions of its own model's file, which in turn call the kernels of
flash-linear-attention, `causal_conv1d` or `mamba_ssm` if those are installed. So the functions are replaced
in that file (per_model.py).
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from torch_reduce_ops._core.torch_private.eager import MODULE_CALL
from torch_reduce_ops._runtime.checkpoints import note_other_values
from torch_reduce_ops._runtime.covers import Function

from ..notices import WATCH
from . import calls, recurrences, tokens
from .layers import file_of, mixing_functions
from .recurrences import Mixer

_running = threading.local()
_CACHE_PARAMETERS = "cache", "cache_params", "past_key_values"


def _replacing(ours: Function, original: Function) -> Function:
    def mix(*args: Any, **kwargs: Any) -> Any:
        mixer = getattr(_running, "mixer", None)
        if mixer is None:
            return original(*args, **kwargs)
        if calls.is_replacing():
            return ours(mixer, *args, **kwargs)
        with WATCH.unnoticed():  # An audit reports only what `invariant` would miss.
            return original(*args, **kwargs)

    return mix


def _cached_states(layer: Any, cache: Any) -> list[Tensor]:
    """Returns a Mamba-1 layer's state. One that has several heads calls the recurrence for each in turn."""
    if cache is None or not cache.has_previous_state(layer.layer_idx):
        return []
    state: Tensor = cache.layers[layer.layer_idx].recurrent_states[0]
    return list(state.unbind(1)) if state.dim() == 4 else [state]


def _tracking(parameters: tuple[str, ...], needs_state: bool, original: Function) -> Function:
    """Wraps the method through which a class of mixers is called."""

    def call_mixer(layer: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(parameters, args, strict=False)), **kwargs}
        found = tokens.tokens_of(
            arguments.get("attention_mask", arguments.get("conv_mask")), arguments.get("seq_idx")
        )
        caches = [arguments[name] for name in _CACHE_PARAMETERS if name in arguments and needs_state]
        if (call := calls.current_call()) is not None:
            call.has_attended = True
        if found is not None and calls.is_replacing():
            note_other_values()
        _running.mixer = Mixer(layer, found, _cached_states(layer, caches[0]) if caches else [])
        try:
            return original(layer, *args, **kwargs)
        finally:
            _running.mixer = None

    return call_mixer


def skipping_padding(original: Function) -> Function:
    """Wraps the method with which a cache keeps a convolution's last columns, so that it keeps no padding."""

    def update(cached: Any, conv_states: Tensor, state_idx: int = 0, *args: Any, **kwargs: Any) -> Any:
        columns, mixer = (
            original(cached, conv_states, state_idx, *args, **kwargs),
            getattr(_running, "mixer", None),
        )
        if mixer is not None and mixer.tokens is not None and calls.is_replacing() and not cached.record_past:
            kept = cached.conv_states[state_idx]
            kept.copy_(recurrences.last_tokens(mixer.tokens, columns, kept.shape[-1]))
        return columns

    return update


def changes(layer_class: Any) -> Iterator[tuple[Any, str, Function]]:
    """Yields what must be wrapped for a class of mixers: an owner, its attribute, and how to wrap it."""
    names, file = mixing_functions(layer_class), file_of(layer_class)
    parameters = tuple(inspect.signature(inspect.unwrap(layer_class.forward)).parameters)[1:]
    yield layer_class, MODULE_CALL, partial(_tracking, parameters, "mamba_selective_scan" in names)
    for name in names:
        yield file, name, partial(_replacing, recurrences.BY_NAME[name])
    if hasattr(file, "create_recurrent_attention_mask"):
        yield file, "create_recurrent_attention_mask", tokens.describing_tokens
