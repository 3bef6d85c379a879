"""torch's kernels for attention, which the attention suites compare ours with."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen  # noqa: F401  (varlen defines its operator)

from .compare import Function


def _on_kernel(
    kernel: SDPBackend, query: Tensor, key: Tensor, value: Tensor, *unused: Tensor, **options: Any
) -> Tensor:
    with sdpa_kernel(kernel):
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)


def dense_peers(device: torch.device, **options: Any) -> dict[str, Function]:
    """Returns torch's fused kernels with these options. They ignore any argument after the value."""
    kernels = {"flash": SDPBackend.FLASH_ATTENTION}
    if device.type == "cuda":
        kernels["cuDNN"] = SDPBackend.CUDNN_ATTENTION
    return {name: partial(_on_kernel, kernel, **options) for name, kernel in kernels.items()}


def efficient(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Runs torch's memory-efficient kernel. It is slower than the others, but takes heads of any size."""
    return _on_kernel(SDPBackend.EFFICIENT_ATTENTION, query, key, value, **options)


def flash_with_window(query: Tensor, key: Tensor, value: Tensor, *unused: Tensor, window: int) -> Any:
    """Runs torch's flash kernel, with each query seeing the `window` keys that end at its own place."""
    return torch.ops.aten._flash_attention_forward(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=query.shape[2],
        max_k=key.shape[2],
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        window_size_left=window - 1,
        window_size_right=0,
    )[0]


def torch_varlen(*tensors: Tensor, max_q: int, max_k: int, is_causal: bool) -> Any:
    """Runs the operator behind torch's `varlen_attn`, on a query, key, value and the two tensors of offsets.

    Unlike that function, the operator takes grouped heads in the same way in every version of torch.
    """
    window_size = [-1, 0 if is_causal else -1]
    return torch.ops.torch_attn._varlen_attn(*tensors, max_q, max_k, is_causal, None, window_size)[0]
