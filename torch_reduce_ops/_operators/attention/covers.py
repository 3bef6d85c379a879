"""The cover of torch's `scaled_dot_product_attention`.

A *cover* replaces the kernel of one of torch's operators while `invariant` is on (`_runtime/covers.py`).

torch has several kernels for attention. They differ in the layout of the result, and in which tensors they
save for the backward pass, and the user's code may rely on either. So the cover finds the kernel that torch
would have chosen, and imitates it in both respects.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from torch_reduce_ops._core.operand import same_shape
from torch_reduce_ops._core.torch_private.autograd import transforms_are_active
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor
from torch_reduce_ops._core.torch_private.eager import choose_sdp_backend
from torch_reduce_ops._runtime.cover_utils import unexpanded, will_be_saved
from torch_reduce_ops._runtime.covers import ABOVE_AUTOGRAD, covers

from .composites import padded_attention
from .problem import LARGEST_HEAD_ON_A_GPU


def _cpu_uses_flash(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    """Whether torch would run its fused kernel on the CPU.

    This repeats torch's rule, since torch's function rejects the fake tensors that a compiler traces with.
    """
    if any(tensor.dim() != 4 or not known(tensor.stride(-1) == 1) for tensor in (query, key, value)):
        return False
    heads = key.shape[1] if enable_gqa else query.shape[1]
    key_shape = query.shape[0], heads, key.shape[2], query.shape[3]
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and same_shape(key.shape, key_shape)
        and same_shape(value.shape, key_shape)
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
    )


def _backend_to_imitate(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, enable_gqa: bool
) -> Any:
    """Returns the SDPBackend that torch would choose. FLASH_ATTENTION is the one that ours resembles."""
    if is_dtensor(query) or transforms_are_active():
        return SDPBackend.FLASH_ATTENTION
    if query.is_cuda:
        return choose_sdp_backend(query, key, value, mask, is_causal, enable_gqa)
    uses_flash = _cpu_uses_flash(query, key, value, mask, enable_gqa)
    return SDPBackend.FLASH_ATTENTION if uses_flash else SDPBackend.MATH


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, **options: Any
) -> Tensor:
    """Runs our operator, and returns its result in the layout that torch's would have.

    Our operator saves its inputs and its result for the backward pass. Those that torch's kernel would not
    save are cloned, so that the user's code may still change them in place.
    """
    backend = _backend_to_imitate(query, key, value, mask, is_causal, options.get("enable_gqa", False))
    is_math, is_saved = backend == SDPBackend.MATH, will_be_saved(query, key, value, mask)
    if is_saved and is_math:
        query, key, value = query.clone(), key.clone(), value.clone()
    if is_saved and mask is not None and (is_math or mask.dtype == torch.bool):
        mask = mask.clone() if mask.requires_grad else unexpanded(mask).clone().expand(mask.shape)
    result: Tensor = padded_attention(query, key, value, mask, is_causal=is_causal, **options)
    if is_math:
        return result.clone(memory_format=torch.contiguous_format) if is_saved else result.contiguous()
    if backend == SDPBackend.EFFICIENT_ATTENTION:  # Its result lies in memory as (batch, query, head, dim).
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    return result


@covers("scaled_dot_product_attention", ABOVE_AUTOGRAD)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Runs our fused operator if it takes the call, and otherwise torch's unfused attention.

    The unfused attention is made of matrix products and a softmax, which have covers of their own.
    """
    head_size = max(*query.shape[-1:], *value.shape[-1:], 0)  # The 0 is for tensors that have no dims.
    suits_a_gpu = query.dtype != torch.float64 and head_size <= LARGEST_HEAD_ON_A_GPU
    if dropout == 0 and (suits_a_gpu or not query.is_cuda):
        return _fused_attention(query, key, value, mask, is_causal, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    result, _ = torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout, is_causal, **options
    )
    return result
