"""The public function of attention. It checks its arguments' types, and calls the operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_flag, as_number, as_optional_tensor, as_tensor
from torch_reduce_ops._runtime.functions import public

from . import rules  # noqa: F401  (it defines the operators)
from .shapes import NAME


def _as_mask(mask: Any, query: Tensor) -> Any:
    """Returns the mask as a plain tensor. torch's `CausalBias` holds no values, so its mask is built here."""
    if type(mask).__name__ != "CausalBias":
        return as_optional_tensor(NAME, "attn_mask", mask)
    queries, keys = mask.seq_len_q, mask.seq_len_kv
    visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
    return visible.tril(keys - queries if mask.variant.name == "LOWER_RIGHT" else 0)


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
    """Returns `softmax(query @ key.mT * scale + attn_mask) @ value`, without holding all the scores.

    A query's result has the same bits in any batch, with any padding, and whether it is computed along with
    its whole sequence (prefill) or alone (decoding). A query that sees no key gives zeros. Keys and values
    that are masked out must still be finite.

    Args:
        query: A float tensor of shape `(..., heads, queries, head_size)`. The dims before the last two are
            optional, and are broadcast among the three tensors.
        key: A tensor of shape `(..., heads, keys, head_size)`, in the same dtype.
        value: A tensor of shape `(..., heads, keys, value_size)`, in the same dtype.
        attn_mask: A tensor that broadcasts to `(..., heads, queries, keys)`. A boolean mask is True where a
            key is seen. One in float32 or the query's dtype is added to the scores, and hides a key with
            `-inf` or its dtype's lowest value. torch's `causal_lower_right` is taken too.
        is_causal: Whether query `i` sees only the keys up to `i`. It may be combined with a mask.
        scale: The factor of the scores. The default is `1 / sqrt(head_size)`.
        enable_gqa: Whether `key` and `value` may have fewer heads, each shared by a group of query heads.

    Returns:
        A tensor of shape `(..., heads, queries, value_size)`.

    Raises:
        RuntimeError: If the shapes or dtypes do not suit each other, or on a GPU if a head size is over 256.
        TypeError: If the dtype is not a float, or is float64 on a GPU.

    Example:
        >>> q, k, v = torch.randn(3, 1, 8, 100, 64)
        >>> prefilled = redux.scaled_dot_product_attention(q, k, v, is_causal=True)
        >>> decoded = redux.scaled_dot_product_attention(q[:, :, -1:], k, v)
        >>> torch.equal(prefilled[:, :, -1:], decoded)
        True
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
