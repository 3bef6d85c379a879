"""Sets up the manager of continuous batching (`generate_batch`) for the attention in paged.py."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from torch_reduce_ops._runtime.covers import Function

from .calls import is_replacing, notice


def false_under_invariant(predicate: Function) -> Function:
    """Wraps a predicate of `transformers`, so that it returns False under `invariant`.

    By such predicates `generate_batch` decides whether to build masks, and whether to use flash attention.
    """
    return lambda *args, **kwargs: not is_replacing() and predicate(*args, **kwargs)


def without_flash_decoding(resolve: Function) -> Function:
    """Wraps the choice of the settings, to turn off flash attention's steps, which lack `read_index`."""

    def resolve_without_tables(*args: Any, **kwargs: Any) -> Any:
        settings = resolve(*args, **kwargs)
        if is_replacing():
            settings.max_blocks_per_request = 0
        return settings

    return resolve_without_tables


def noticing_autocast(make_manager: Function) -> Function:
    """Wraps the method that gives a model its manager."""

    @functools.wraps(make_manager)
    def notice_and_make(model: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled(model.device.type):
            notice(
                "transformers::generate_batch",
                "it runs the model on another thread, which this autocast does not reach, so its precision "
                "is not that of your other calls. Convert the model's weights instead of using autocast",
            )
        return make_manager(model, *args, **kwargs)

    return notice_and_make


def staying_inside_invariant(initialize: Function) -> Function:
    """Wraps the constructor of the object that holds a manager's inputs, which now has no masks.

    Without them, `transformers`' own attention would let requests see each other. So a later step outside
    `invariant` raises. In a step during which `invariant` ends, an empty mask makes that attention fail.
    """

    def initialize_and_guard(inputs: Any, *args: Any, **kwargs: Any) -> None:
        initialize(inputs, *args, **kwargs)
        get_inputs = type(inputs).get_model_kwargs

        def get_guarded_inputs(*args: Any, **kwargs: Any) -> Any:
            if not is_replacing():
                raise RuntimeError(
                    "This manager of continuous batching was made under torch_reduce_ops.invariant, and runs "
                    "only there. Make a new one, or use set_invariant(True) for as long as it lives."
                )
            return {**get_inputs(reference(), *args, **kwargs), "attention_mask": empty_mask}

        if is_replacing():
            # A cycle would keep the cache's memory until the next collection of garbage.
            reference, empty_mask = weakref.ref(inputs), torch.empty(1, 0, 0, 0, device=inputs.device)
            inputs.get_model_kwargs = get_guarded_inputs

    return initialize_and_guard
