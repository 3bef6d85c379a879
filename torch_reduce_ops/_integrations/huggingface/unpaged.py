"""Computes a model's attention on our kernels, for every call but those of `generate_batch`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._operators.attention.functions import scaled_dot_product_attention, varlen_attn
from torch_reduce_ops._runtime.checkpoints import note_other_values

from .attention_call import AttentionCall, applied, kernel_options, layout_for
from .formulas import Formula
from .layout import Layout
from .lazy import is_unused, values_of

_FLASH_SEQUENCES = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


def _attend_packed(inputs: list[Tensor], sequences: list[Any], options: dict[str, Any]) -> Tensor:
    """Joins the rows into one, and calls `varlen_attn` with the offsets and bounds in `sequences`."""
    rows, _, length, _ = inputs[0].shape
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in inputs)
    result: Tensor = varlen_attn(query, key, value, *sequences, **options).unflatten(0, (rows, length))
    return result


def _dense_mask(mask: Tensor | None, bias: Tensor | None, dtype: torch.dtype, keys: int) -> Tensor | None:
    """Returns the mask with the bias added, in a dtype that our kernels take beside queries of `dtype`."""
    if mask is not None and mask.shape[-1] > keys:
        mask = mask[..., :keys]
    if bias is not None and mask is not None:
        mask = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
    elif bias is not None:
        mask = bias
    return mask if mask is None or mask.dtype in (torch.bool, torch.float32, dtype) else mask.float()


def _reordered(tensor: Tensor, dim: int, order: Tensor) -> Tensor:
    """Puts each row of a 4-D tensor in its own order along `dim`, which is 2 or 3."""
    index = order[:, None, :, None] if dim == 2 else order[:, None, None, :]
    tensor = tensor.expand(order.shape[0], -1, -1, -1)
    return tensor.gather(dim, index.to(tensor.device).expand(tensor.shape))


def without_gaps(key: Tensor, value: Tensor, mask: Any, layout: Layout | None) -> tuple[Tensor, Tensor, Any]:
    """Reorders the keys of each row so that no padding lies between two of them."""
    order = None if layout is None else layout.key_order
    if mask is None or order is None or order.shape[-1] != key.shape[2]:
        return key, value, mask
    return _reordered(key, 2, order), _reordered(value, 2, order), _reordered(mask, 3, order)


def _is_causal_without_a_mask(call: AttentionCall, formula: Formula) -> bool:
    is_causal = call.keywords.get("is_causal")
    is_causal = getattr(call.module, "is_causal", True) if is_causal is None else is_causal
    return bool(is_causal and "is_causal" in formula.applied and call.query.shape[2] > 1)


def attend(call: AttentionCall, formula: Formula) -> Tensor:
    """Returns the result, in the shape (rows, length, heads, size)."""
    query, key, value = inputs = [call.query.to(call.value.dtype), call.key.to(call.value.dtype), call.value]
    mask, layout, options = call.mask, layout_for(call), kernel_options(call, formula)
    bias, dropout = applied(call, formula, "position_bias"), call.keywords.get("dropout") or 0.0
    is_causal, keys = mask is None and _is_causal_without_a_mask(call, formula), key.shape[2]
    if dropout:
        note_other_values()

    if mask is None:  # Flash attention then takes its window and its packed sequences from keywords.
        reach = (applied(call, formula, "sliding_window") or 0) - 1
        if applied(call, formula, "cu_seq_lens_q") is not None:
            options["window_size"] = reach, 0 if is_causal else reach
            return _attend_packed(inputs, [call.keywords[name] for name in _FLASH_SEQUENCES], options)
        options["window_size"] = reach, reach
    elif layout is not None and is_unused(mask) and mask.shape[2:] == (query.shape[2], keys):
        if layout.offsets is None:
            mask, options["window_size"] = None, (layout.window, 0)
        elif bias is None and not dropout:  # `varlen_attn` takes neither.
            offsets, options["window_size"] = layout.offsets.to(query.device), (layout.window, 0)
            return _attend_packed(inputs, [offsets, offsets, layout.longest, layout.longest], options)

    mask = _dense_mask(values_of(mask), bias, query.dtype, keys)
    key, value, mask = without_gaps(key, value, mask, layout)
    result: Tensor = scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, dropout_p=dropout, **options
    )
    return result.transpose(1, 2).contiguous()
