"""torch's attention, from ours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from torch_reduce_ops._core.operand import same_shape
from torch_reduce_ops._core.torch_private.autograd import transforms_are_active
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor
from torch_reduce_ops._core.torch_private.eager import attention_kernel_of_torch
from torch_reduce_ops._operators.attention.problem import LARGEST_HEAD_ON_A_GPU

from .cover import Level, covers, redux, will_be_saved, without_repeats


def _cpu_kernel_is_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> bool:
    """torch's own rule. Its function for that says no to every fake tensor, which a compiler traces with."""
    if any(each.dim() != 4 or not known(each.stride(-1) == 1) for each in (query, key, value)):
        return False
    heads = key.shape[1] if enable_gqa else query.shape[1]
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and all(
            same_shape(each.shape, (query.shape[0], heads, key.shape[2], query.shape[3]))
            for each in (key, value)
        )
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
    )


def _kernel_of_torch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, enable_gqa: bool
) -> Any:
    """The SDPBackend that torch would choose. Our operator behaves as its flash kernel does."""
    if is_dtensor(query) or transforms_are_active():
        return SDPBackend.FLASH_ATTENTION
    if query.is_cuda:
        return attention_kernel_of_torch(query, key, value, mask, is_causal, enable_gqa)
    return (
        SDPBackend.FLASH_ATTENTION
        if _cpu_kernel_is_fused(query, key, value, mask, enable_gqa)
        else SDPBackend.MATH
    )


def _fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, **options: Any
) -> Tensor:
    """As with torch's kernel: the result has its layout, and what it does not save may be edited later."""
    kernel = _kernel_of_torch(query, key, value, mask, is_causal, options.get("enable_gqa", False))
    is_unfused, is_saved = kernel == SDPBackend.MATH, will_be_saved(query, key, value, mask)
    if is_saved and is_unfused:
        query, key, value = query.clone(), key.clone(), value.clone()
    if is_saved and mask is not None and (is_unfused or mask.dtype == torch.bool):
        mask = mask.clone() if mask.requires_grad else without_repeats(mask).clone().expand(mask.shape)
    result: Tensor = redux.scaled_dot_product_attention.default(
        query, key, value, mask, is_causal=is_causal, **options
    )
    if is_unfused:
        return result.clone(memory_format=torch.contiguous_format) if is_saved else result.contiguous()
    if kernel == SDPBackend.EFFICIENT_ATTENTION:
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    return result


@covers("scaled_dot_product_attention", Level.AUTOGRAD)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    too_wide = (
        query.dtype == torch.float64 or max(*query.shape[-1:], *value.shape[-1:], 0) > LARGEST_HEAD_ON_A_GPU
    )
    if dropout == 0 and not (query.is_cuda and too_wide):
        return _fused(query, key, value, mask, is_causal, **options)
    # torch's unfused attention is made of products and a softmax, which are covered.
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout, is_causal, **options
    )[0]
