"""The covers of torch's `scaled_dot_product_attention`, its causal biases and `varlen_attn`.

A *cover* replaces the kernel of one of torch's operators while `invariant` is on (`_runtime/covers.py`).

torch has several kernels for attention. They differ in the layout of the result, and in which tensors they
save for the backward pass, and the user's code may rely on either. So the cover finds the kernel that torch
would have chosen, and imitates it in both respects.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from torch_reduce_ops._core.operand import Operand, check_out, same_shape
from torch_reduce_ops._core.torch_private.autograd import transforms_are_active
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor
from torch_reduce_ops._core.torch_private.eager import choose_sdp_backend, without_autocast
from torch_reduce_ops._runtime.checkpoints import note_other_values
from torch_reduce_ops._runtime.cover_utils import is_supported, unexpanded, will_be_saved
from torch_reduce_ops._runtime.covers import ABOVE_AUTOGRAD, covers
from torch_reduce_ops._runtime.registration import register_composite

from .composites import packed_attention, padded_attention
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
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> Any:
    """Returns the SDPBackend that torch would choose. FLASH_ATTENTION is the one that ours resembles."""
    if is_dtensor(query) or transforms_are_active():
        return SDPBackend.FLASH_ATTENTION
    if query.is_cuda:
        return choose_sdp_backend(query, key, value, mask, dropout_p, is_causal, enable_gqa)
    uses_flash = dropout_p == 0 and _cpu_uses_flash(query, key, value, mask, enable_gqa)
    return SDPBackend.FLASH_ATTENTION if uses_flash else SDPBackend.MATH


def _can_fuse(query: Tensor, value: Tensor, dropout_p: float) -> bool:
    """Whether our fused operator takes a call."""
    head_size = max(*query.shape[-1:], *value.shape[-1:], 0)  # The 0 is for tensors that have no dims.
    suits_a_gpu = query.dtype != torch.float64 and head_size <= LARGEST_HEAD_ON_A_GPU
    return 0 <= dropout_p <= 1 and (suits_a_gpu or not query.is_cuda)


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    **options: Any,
) -> Tensor:
    """Runs our operator, and returns its result in the layout that torch's would have.

    Our operator saves its inputs and its result for the backward pass. Those that torch's kernel would not
    save are cloned, so that the user's code may still change them in place.
    """
    if dropout_p:
        note_other_values()
    enable_gqa = options.get("enable_gqa", False)
    backend = _backend_to_imitate(query, key, value, mask, dropout_p, is_causal, enable_gqa)
    is_math, is_saved = backend == SDPBackend.MATH, will_be_saved(query, key, value, mask)
    if is_saved and is_math:
        query, key, value = query.clone(), key.clone(), value.clone()
    if is_saved and mask is not None and (is_math or mask.dtype == torch.bool):
        mask = mask.clone() if mask.requires_grad else unexpanded(mask).clone().expand(mask.shape)
    result: Tensor = padded_attention(
        query, key, value, mask, dropout_p=dropout_p, is_causal=is_causal, **options
    )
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
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Runs our fused operator if it takes the call, and otherwise torch's unfused attention.

    The unfused attention is made of matrix products and a softmax, which have covers of their own.
    """
    if _can_fuse(query, value, dropout_p):
        return _fused_attention(query, key, value, mask, dropout_p, is_causal, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    result, _ = torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout_p, is_causal, **options
    )
    return result


def _lower_right_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, scale: float | None, enable_gqa: bool
) -> Tensor:
    """Computes a call whose mask is torch's `causal_lower_right` (`_integrations/switch/causal_bias.py`).

    It is an operator because Dynamo, which would trace into a function, cannot trace the choice of a layout.
    """
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    if all(map(is_supported, (query, key, value))) and _can_fuse(query, value, dropout_p):
        return _fused_attention(query, key, value, None, dropout_p, False, window_size=(-1, 0), **options)
    queries, keys = query.shape[-2], key.shape[-2]
    mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout_p, **options)


register_composite(
    "_lower_right_attention",
    "(Tensor query, Tensor key, Tensor value, float dropout_p, float? scale, bool enable_gqa) -> Tensor",
    _lower_right_attention,
)


def _packed_result_and_lse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: Sequence[int] | None = None,
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """Computes a call of the operator behind torch's `varlen_attn`. In torch 2.11 it ends at `window_size`.

    That operator takes grouped heads whatever `enable_gqa` says, and autocast does not apply to it.
    `num_splits` only tunes torch's kernel.
    """
    window_size = [-1, -1] if window_size is None else window_size
    with without_autocast():
        return packed_attention(
            query,
            key,
            value,
            cu_seq_q,
            cu_seq_k,
            max_q,
            max_k,
            scale=scale,
            window_size=[window_size[0], 0] if is_causal else window_size,
            enable_gqa=True,
            seqused_k=seqused_k,
            block_table=block_table,
            return_lse=True,
        )


@covers("torch_attn::_varlen_attn", ABOVE_AUTOGRAD)
def _varlen_attn(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, its log-sum-exp, and the zeros that torch gives as the state of its dropout."""
    result, lse = _packed_result_and_lse(query, *args, **kwargs)
    if known(query.stride(0) < query.stride(1)):  # torch's result lies in memory as its query does.
        result = result.transpose(0, 1).contiguous().transpose(0, 1)
    return result, lse, torch.zeros(2, dtype=torch.uint64, device=query.device)


@covers("torch_attn::_varlen_attn_out", ABOVE_AUTOGRAD)
def _varlen_attn_out(out: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Writes the result to `out`, and returns its log-sum-exp."""
    result, lse = _packed_result_and_lse(*args, **kwargs)
    check_out("varlen_attn", Operand.of(out), Operand.of(result))
    out.copy_(result)
    return lse
