"""Replaces a model's attention function with one that computes the same formula on our kernels.

Such a function takes the attention module, the query, key and value in the shape (rows, heads, length, size),
and a mask. It returns its result in the shape (rows, length, heads, size), and the weights or None.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.covers import Function

from ..notices import WATCH
from . import paged, unpaged
from .attention_call import AttentionCall, check_mask, config_of, is_paged, layout_for, why_not_ours
from .calls import current_call, is_replacing, notice
from .formulas import MODULE_SINKS, Formula, formula_of

# This is what `paged|eager` computes, whatever the model's own function does.
_PAGED_FORMULA = Formula((MODULE_SINKS,), ())


def _run_unwatched(run: Callable[[], Any]) -> Any:
    """Runs an attention function whose softmax and mask an audit need not report."""
    if torch.compiler.is_compiling():
        return run()
    with WATCH.values_unwatched():
        return run()


def _wants_weights(call: AttentionCall) -> bool:
    return bool(call.keywords.get("output_attentions", getattr(config_of(call), "output_attentions", False)))


def _attend(
    original: Function,
    without_pages: Function,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *others: Any,
    **keywords: Any,
) -> Any:
    """Stands in for the attention function `original`.

    `without_pages` is the function that the model calls outside `generate_batch`, often the same one.
    The formula is taken from it, so that a model computes the same with a paged cache and without.
    """
    call, model_call = AttentionCall(module, query, key, value, attention_mask, keywords), current_call()
    run_original = partial(original, module, query, key, value, attention_mask, *others, **keywords)
    fields = None if others else formula_of(without_pages)
    formula = None if fields is None else Formula(*fields)
    if model_call is not None:
        model_call.has_attended = True
        check_mask(call, model_call)
    why_not = why_not_ours(call, formula)
    if why_not is not None and not query.is_meta:
        notice(
            f"transformers::{type(module).__name__}", f"its attention function runs as it is, since {why_not}"
        )

    if not is_replacing():
        would_be_mended = why_not is None and (is_paged(call) or layout_for(call) is not None)
        return _run_unwatched(run_original) if would_be_mended else run_original()
    if is_paged(call):
        if keywords.get("block_table") is not None:
            notice("transformers::generate_batch", "its manager was made outside invariant. Make it inside")
        elif model_call is not None and model_call.may_page:
            return paged.attend(call, formula or _PAGED_FORMULA), None
        return run_original()
    if formula is None or why_not is not None:
        return run_original()
    # Our kernels never hold the weights, so an eager function that is asked for them is run for those alone.
    has_weights = _wants_weights(call) and "eager" in original.__name__
    return unpaged.attend(call, formula), _run_unwatched(run_original)[1] if has_weights else None


def replacing_attention(look_up: Function) -> Function:
    """Wraps the lookup in `transformers`' registry of attention functions. `eager` is the model's own."""

    def look_up_ours(registry: Any, attn_implementation: str | None, default: Function) -> Function:
        original = without_pages = look_up(registry, attn_implementation, default)
        if attn_implementation is not None and attn_implementation.startswith("paged|"):
            without_pages = look_up(registry, attn_implementation.removeprefix("paged|"), default)
        return partial(_attend, original, without_pages)

    return look_up_ours
