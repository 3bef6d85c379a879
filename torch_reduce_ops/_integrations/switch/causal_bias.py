"""Sends attention with torch's `causal_lower_right` to our fused kernels while `invariant` is on.

Such a bias holds no values, and takes a call of `scaled_dot_product_attention` before the dispatcher sees it.
It then calls one of torch's fused kernels directly, or builds a dense mask. So it needs a patch in Python.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.swap import Swap
from torch_reduce_ops._core.torch_private.eager import wrapped_causal_bias_dispatch


def _fuse_lower_right(original_dispatch: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        # torch turns any other bias into `is_causal`, which has a cover. It also gets the bad calls.
        if (
            attn_mask.variant.name != "LOWER_RIGHT"
            or attn_mask.seq_len_q == attn_mask.seq_len_kv
            or is_causal
            or any(tensor.is_nested or tensor.dim() < 2 for tensor in (query, key, value))
            or (attn_mask.seq_len_q, attn_mask.seq_len_kv) != (query.shape[-2], key.shape[-2])
        ):
            return original_dispatch(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        return torch.ops.redux._lower_right_attention.default(query, key, value, dropout_p, scale, enable_gqa)

    return dispatch


def fused_causal_bias() -> Swap:
    """Returns the change to torch's `CausalBias` that sends its calls to our kernels while it is active."""
    return wrapped_causal_bias_dispatch(_fuse_lower_right)
