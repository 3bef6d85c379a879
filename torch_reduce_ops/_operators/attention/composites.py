"""Defines `torch.ops.redux.scaled_dot_product_attention` and `torch.ops.redux.varlen_attn`.

The backward pass needs each query's statistics, but users want the result alone. So the kernels belong to
private operators that return both (rules.py), and the public operators are composed from those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.registration import register_composite
from torch_reduce_ops._runtime.rules import OPERATORS

from . import rules  # noqa: F401  (it defines the private operators)
from .call import AttentionCall
from .derivatives import gradients
from .shapes import leading_dims

_redux = torch.ops.redux


def _sides(name: str, window_size: Sequence[int]) -> Sequence[int]:
    if len(window_size) != 2:
        raise ValueError(f"redux::{name}: window_size must be (left, right), but got {list(window_size)}")
    return window_size


def _returned(results: Sequence[Tensor], return_lse: bool) -> Any:
    out, statistics = results
    # On a DTensor, torch 2.11 gets the gradient of `select` wrong if the dim is negative.
    return (out, statistics[..., 0, :].float()) if return_lse else out


def padded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    dropout_p: float = 0.0,
    window_size: Sequence[int] = (-1, -1),
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """The kernel of `redux::scaled_dot_product_attention`."""
    left, right = _sides("scaled_dot_product_attention", window_size)
    seeds = None
    if dropout_p > 0:
        heads = leading_dims([query.shape, key.shape, value.shape], enable_gqa) or (1,)
        # Starting from the query gives the seeds its device and its subclass, such as DTensor.
        seeds = torch.randint_like(query.new_empty(heads, dtype=torch.int64), 2**63 - 1)
    results = _redux._scaled_dot_product_attention.default(
        query,
        key,
        value,
        sinks,
        attn_mask,
        seeds,
        is_causal,
        dropout_p,
        scale,
        enable_gqa,
        left,
        right,
        softcap,
    )
    return _returned(results, return_lse)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """The kernel of `redux::varlen_attn`."""
    left, right = _sides("varlen_attn", window_size)
    sequences, options = (cu_seq_q, cu_seq_k, max_q, max_k), (scale, enable_gqa, left, right, softcap)
    results = _redux._varlen_attn.default(
        query, key, value, sinks, *sequences, *options, seqused_k, block_table
    )
    return _returned(results, return_lse)


def _gradients_without_statistics(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    result: Tensor,
    grad: Tensor,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool = True,
) -> tuple[Tensor, ...]:
    """The kernel of `redux::_attention_backward`, which stored programs hold if they compute a gradient."""
    call = AttentionCall(query, key, value, None, scale, enable_gqa, -1, -1, None, attn_mask, None, is_causal)
    _, statistics = OPERATORS["_scaled_dot_product_attention"](call)
    call = call._replace(out=result, statistics=statistics, grad=grad)
    return tuple(gradients(call, ("query", "key", "value")).values())


_PARAMETERS: dict[str, tuple[Callable[..., Any], str]] = {
    "scaled_dot_product_attention": (
        padded_attention,
        "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, *, bool is_causal=False, "
        "float? scale=None, bool enable_gqa=False, float dropout_p=0., SymInt[] window_size=[-1, -1], "
        "float? softcap=None, Tensor? sinks=None",
    ),
    "varlen_attn": (
        packed_attention,
        "Tensor query, Tensor key, Tensor value, Tensor cu_seq_q, Tensor? cu_seq_k, SymInt max_q, "
        "SymInt max_k, *, float? scale=None, SymInt[] window_size=[-1, -1], bool enable_gqa=False, "
        "Tensor? seqused_k=None, Tensor? block_table=None, float? softcap=None, Tensor? sinks=None",
    ),
}
for _name, (_kernel, _parameters) in _PARAMETERS.items():
    register_composite(_name, f"({_parameters}) -> Tensor", _kernel)
    # A call that passes `return_lse` gets this overload, which returns one tensor or two.
    register_composite(f"{_name}.return_lse", f"({_parameters}, bool return_lse) -> Any", _kernel)
register_composite(
    "_attention_backward",
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor result, Tensor grad, bool is_causal, "
    "float? scale, bool enable_gqa=True) -> (Tensor, Tensor, Tensor)",
    _gradients_without_statistics,
)
