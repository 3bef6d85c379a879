"""`AttentionCall`, which holds the arguments of any of attention's operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic

import torch
from typing_extensions import NamedTuple

from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.rules import TensorT


class AttentionCall(NamedTuple, Generic[TensorT]):
    """The arguments mean what they do in the public functions (functions.py)."""

    query: TensorT
    key: TensorT
    value: TensorT
    sinks: TensorT | None
    scale: float | None
    enable_gqa: bool
    left: int  # The two sides of `window_size`.
    right: int
    softcap: float | None
    # Only `scaled_dot_product_attention` has these. `seeds` has one for each head of the result.
    attn_mask: TensorT | None = None
    seeds: TensorT | None = None
    is_causal: bool = False
    dropout_p: float = 0.0
    # Only `varlen_attn` has these.
    cu_seq_q: TensorT | None = None
    cu_seq_k: TensorT | None = None
    seqused_k: TensorT | None = None
    block_table: TensorT | None = None
    max_q: int = 0
    max_k: int = 0
    # Only the backward operators have these: the two results of the forward pass, and their gradients.
    out: TensorT | None = None
    statistics: TensorT | None = None
    grad: TensorT | None = None
    statistics_grad: TensorT | None = None

    @property
    def is_packed(self) -> bool:
        return self.cu_seq_q is not None

    @property
    def function_name(self) -> str:
        return "varlen_attn" if self.is_packed else "scaled_dot_product_attention"


def heads_of(shape: Sequence[int]) -> int:
    return shape[-3] if len(shape) > 2 else 1


def scale_of(call: AttentionCall[Any]) -> Any:
    """Returns the factor of the scores. With a head size of 0 the scores are all 0, so any factor will do."""
    return 1 / torch.sym_sqrt(torch.sym_max(call.query.shape[-1], 1)) if call.scale is None else call.scale


def key_heads_of(call: AttentionCall[Any], heads: int) -> int:
    """Returns how many heads the kernels see in the keys and the values of a padded batch.

    If the two have different numbers of heads, both are repeated to `heads`, which is the result's number.
    """
    key_heads = heads_of(call.key.shape)
    return key_heads if known(key_heads == heads_of(call.value.shape)) else heads
