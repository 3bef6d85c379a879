"""The typed Python function of attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_flag, as_number, as_optional_tensor, as_tensor
from torch_reduce_ops._runtime.functions import public

from . import rules  # noqa: F401  (it defines the operators)
from .shapes import NAME


def _as_mask(mask: Tensor | None, query: Tensor) -> Any:
    """What torch's `causal_lower_right` and `causal_upper_left` return holds no values of its own."""
    if type(mask).__name__ != "CausalBias":
        return as_optional_tensor(NAME, "attn_mask", mask)
    bias: Any = mask
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    seen = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
    return seen.tril(keys - queries if bias.variant.name == "LOWER_RIGHT" else 0)


@public
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, fused.

    A query's result is the same in any batch, with any padding, and prefilled or decoded.
    """
    result: Tensor = torch.ops.redux.scaled_dot_product_attention.default(
        as_tensor(NAME, "query", query),
        as_tensor(NAME, "key", key),
        as_tensor(NAME, "value", value),
        _as_mask(attn_mask, query),
        is_causal=as_flag(NAME, "is_causal", is_causal),
        scale=None if scale is None else as_number(NAME, "scale", scale),
        enable_gqa=as_flag(NAME, "enable_gqa", enable_gqa),
    )
    return result
