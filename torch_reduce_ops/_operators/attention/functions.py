"""The typed Python function of attention."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_flag, as_number, as_optional_tensor, as_tensor
from torch_reduce_ops._runtime.functions import public

from . import rules  # noqa: F401  (it defines the operators)
from .shapes import NAME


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
        as_optional_tensor(NAME, "attn_mask", attn_mask),
        is_causal=as_flag(NAME, "is_causal", is_causal),
        scale=None if scale is None else as_number(NAME, "scale", scale),
        enable_gqa=as_flag(NAME, "enable_gqa", enable_gqa),
    )
    return result
