"""Keeps track of the call of a model that is running on this thread.

A model does not tell its mask function which positions it was given, so the mask function asks here. Models
nest, as `LlamaForCausalLM` holds a `LlamaModel`, and the innermost call counts.

`torch.compile` traces this package's replacements. A function that is marked `assume_constant_result` is run
while it traces, and not by the compiled code, which is compiled again whenever the switch changes.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import assume_constant_result

from ..notices import WATCH
from ..values import may_read
from .layout import Layout
from .models import CHECK_IT, Inspection, inspect_model

_running = threading.local()
_inspections: weakref.WeakKeyDictionary[Any, Inspection] = weakref.WeakKeyDictionary()


class ModelCall:
    """One call of a model's `forward`."""

    def __init__(
        self,
        arguments: dict[str, Any],
        parameters: tuple[str, ...],
        length_limit: int | None,
        outer: ModelCall | None,
    ) -> None:
        self.takes_tokens = "input_ids" in parameters
        # A model that has no such parameter may still swallow the argument in its `**kwargs`.
        self.positions: Tensor | None = (
            arguments.get("position_ids") if "position_ids" in parameters else None
        )
        self.offsets: Tensor | None = arguments.get("cu_seq_lens_q")  # Those of packed sequences.
        # These show packed sequences too, but we keep those apart only in a call that has `positions`.
        self.ignored_positions = None if "position_ids" in parameters else arguments.get("position_ids")
        self.sequence_numbers: Tensor | None = arguments.get("seq_idx")
        self.attends_across = arguments.get("encoder_hidden_states") is not None
        self.given_mask = arguments.get("attention_mask")
        self.length_limit = length_limit
        self.may_page = True  # Whether paged.py knows this version's continuous batching.
        # The rest is filled in as the call runs. A model may build the masks for the one inside it.
        self.is_wrapper = False  # Whether it has called another model.
        self.has_attended = False
        self.updated_layers: list[int] = []  # Of a paged cache.
        # Where it has had a mask built, if it has.
        self.mask_device: torch.device | None = None if outer is None else outer.mask_device
        self.layout: Layout | None = None  # That of the latest such mask.
        self.tokens: Any = None  # What its recurrent layers must know of padding and packing (tokens.py).
        self.has_gaps: bool = outer is not None and outer.has_gaps  # Whether padding lies between two tokens.
        # The most padding that any row has after its first token.
        self.inner_padding: int = 0 if outer is None else outer.inner_padding

    def check_length(self, length: int) -> None:
        if self.length_limit is not None and length > self.length_limit:
            notice(
                "transformers::long_context",
                "past the length that its config sets for that, this model encodes a token's position by the "
                "length of the whole batch. Use shorter sequences, or a rope_type such as 'yarn'",
            )


def current_call() -> ModelCall | None:
    return getattr(_running, "call", None)


@assume_constant_result
def notice(name: str, risk: str) -> None:
    WATCH.notice(name, risk)


@assume_constant_result
def is_replacing() -> bool:
    """Whether `invariant` is on. Under `audit` alone, the adapter changes no result."""
    return WATCH.covering


def forget_models() -> None:
    """Makes the next call of each model inspect it anew, since it may have been edited meanwhile."""
    _inspections.clear()


@assume_constant_result
def _check_model(address: int) -> tuple[tuple[str, ...], int | None]:
    """Notices the risks of the model with this `id`. torch 2.11 cannot pass a module here while it traces."""
    model = ctypes.cast(address, ctypes.py_object).value
    if model not in _inspections:
        from .per_model import change_files_of  # It imports this module.

        change_files_of(model)
        _inspections[model] = inspect_model(model)
    risks, parameters, length_limit = _inspections[model]
    for name, risk in risks:
        WATCH.notice(name, risk)
    return parameters, length_limit


def _is_packed_without_positions(call: ModelCall) -> bool:
    positions, numbers, mask = call.ignored_positions, call.sequence_numbers, call.given_mask
    if isinstance(positions, Tensor) and may_read(positions):
        restarts = positions.diff() <= 0
        if isinstance(mask, Tensor) and mask.shape == positions.shape:
            restarts = restarts & (mask[..., 1:] * mask[..., :-1] != 0).to(restarts.device)
        if restarts.any():
            return True
    return call.positions is None and numbers is not None and may_read(numbers) and bool(numbers.diff().any())


def _check_finished_call(model: Any, call: ModelCall) -> None:
    """Notices a language model that has gone round our attention or our masks."""
    name, positions = f"transformers::{type(model).__name__}", call.positions
    if not call.has_attended:
        notice(
            name,
            f"it mixes tokens by code of its own, whose bits may depend on padding or the cache. {CHECK_IT}",
        )
    is_unmasked = call.given_mask is None and call.mask_device is None
    if is_unmasked and positions is not None and may_read(positions) and (positions[..., 1:] == 0).any():
        notice(name, "it builds no mask, so packed sequences see each other. Give each a row of its own")


def tracking_calls(
    why_unknown: str | None, why_no_batching: str | None, original: Callable[..., Any]
) -> Callable[..., Any]:
    """Wraps the method through which every model is called.

    The two reasons say why the adapter does not know this `transformers`, or its continuous batching.
    """

    def call_model(model: Any, *args: Any, **kwargs: Any) -> Any:
        if fault := why_unknown or ("read_index" in kwargs and why_no_batching):
            notice("transformers::version", fault)
        if why_unknown:
            return original(model, *args, **kwargs)
        parameters, length_limit = _check_model(id(model))
        arguments, outer = {**dict(zip(parameters, args, strict=False)), **kwargs}, current_call()
        call = _running.call = ModelCall(arguments, parameters, length_limit, outer)
        call.may_page = why_no_batching is None
        try:
            if call.takes_tokens and _is_packed_without_positions(call):
                risk = "only position_ids keep its sequences apart, and only in a model that takes those"
                notice("transformers::packing", risk)
            result = original(model, *args, **kwargs)
        finally:
            _running.call = outer
        if outer is not None and (call.takes_tokens or call.has_attended):
            outer.is_wrapper = True
        if call.takes_tokens and not call.is_wrapper:
            _check_finished_call(model, call)
        return result

    return call_model
