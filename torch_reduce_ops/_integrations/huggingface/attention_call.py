"""One call of a model's attention function, and the checks that need only its arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._operators.attention.problem import LARGEST_HEAD_ON_A_GPU

from .calls import ModelCall, current_call, notice
from .formulas import MODULE_SINKS, Formula
from .layout import Layout, layout_of
from .masks import outgrows_the_cache
from .models import CHECK_IT, SPARSE_LAYER_TYPE
from .padding import notice_gaps, notice_positions


class AttentionCall(NamedTuple):
    module: Any
    query: Tensor  # In the shape (rows, heads, length, size), like the key and the value.
    key: Tensor
    value: Tensor
    mask: Any
    keywords: dict[str, Any]


def config_of(call: AttentionCall) -> Any:
    return getattr(call.module, "config", None)


def is_paged(call: AttentionCall) -> bool:
    """Whether it is a step of `generate_batch`."""
    return call.keywords.get("read_index") is not None


def applied(call: AttentionCall, formula: Formula, keyword: str) -> Any:
    """Returns a keyword's value if the model's own function would apply it, and otherwise None."""
    return call.keywords.get(keyword) if keyword in formula.applied else None


def kernel_options(call: AttentionCall, formula: Formula) -> dict[str, Any]:
    """Returns the keywords that both of our attention functions take."""
    sinks = getattr(call.module, "sinks", None) if MODULE_SINKS in formula.applied else None
    for keyword in "s_aux", "sinks":
        if applied(call, formula, keyword) is not None:
            sinks = call.keywords[keyword]
    return {
        "scale": call.keywords.get("scaling"),
        "enable_gqa": call.query.shape[1] != call.key.shape[1],
        "softcap": applied(call, formula, "softcap"),
        "sinks": None if sinks is None else sinks.flatten(),
    }


def layout_for(call: AttentionCall) -> Layout | None:
    """Returns the mask's layout. A sparse layer hides more keys of its mask, which leaves the layout true."""
    layout, model_call = layout_of(call.mask), current_call()
    if layout is not None or model_call is None or model_call.layout is None:
        return layout
    is_sparse = set(getattr(config_of(call), "layer_types", None) or ()) == {SPARSE_LAYER_TYPE}
    # Checkpointing runs a layer again after the model's call has ended, and it must then do the same.
    may_run_again = model_call.layout.key_order is not None and torch.is_grad_enabled()
    return model_call.layout if is_sparse and not may_run_again else None


def check_mask(call: AttentionCall, model_call: ModelCall) -> None:
    """Notices a mask under which the result may depend on padding or on the cache."""
    mask, layout, keys = call.mask, layout_for(call), call.key.shape[-2]
    if mask is None:
        is_causal = not is_paged(call) and getattr(call.module, "is_causal", False)
        misses_window = is_causal and outgrows_the_cache(config_of(call), keys)
    else:
        misses_window = layout is not None and layout.misses_window
    if misses_window:
        risk = "the model's cache slides, but its mask does not. Use shorter sequences"
        notice("transformers::sliding_window", risk)
    if layout is not None:
        if layout.is_shifted and model_call.takes_tokens and model_call.positions is None:
            notice_positions()
        if layout.has_gaps and (call.keywords.get("position_bias") is not None or mask.shape[-1] != keys):
            notice_gaps("has a bias or keys of its own")
    elif isinstance(mask, Tensor):
        # A model that lies on several devices has its masks moved, which changes no value.
        if mask is not model_call.given_mask and mask.device == model_call.mask_device:
            risk = f"it edits the attention mask, or makes its own. {CHECK_IT}"
            notice(f"transformers::{type(call.module).__name__}", risk)
        elif model_call.has_gaps:
            notice_gaps("edits or moves its attention mask")


def why_not_ours(call: AttentionCall, formula: Formula | None) -> str | None:
    """Returns why our kernels cannot take the call, or None if they can."""
    query, mask = call.query, call.mask
    if formula is None:
        return "we do not know its formula. Use attn_implementation='sdpa' if the model allows it"
    for keyword in formula.unknown:
        if call.keywords.get(keyword) is not None and not (keyword == "cache" and is_paged(call)):
            return f"we do not know what it does with `{keyword}`. Try another attn_implementation"
    if query.dim() != 4 or not (mask is None or (isinstance(mask, Tensor) and mask.dim() in (3, 4))):
        return "we do not know this kind of mask or query. Pass a 2-D or 4-D attention_mask"
    if query.device.type not in ("cpu", "cuda"):
        return "our kernels run only on the CPU and on CUDA devices"
    is_large = max(query.shape[-1], call.value.shape[-1]) > LARGEST_HEAD_ON_A_GPU
    if query.device.type == "cuda" and (is_large or query.dtype == torch.float64):
        return "on a GPU our kernels take neither float64 nor heads of over 512. Run it on the CPU"
    return None
