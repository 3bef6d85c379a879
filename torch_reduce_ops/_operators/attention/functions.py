"""The public functions of attention. They check their arguments' types, and call the operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.arguments import (
    as_flag,
    as_int,
    as_ints,
    as_number,
    as_optional_tensor,
    as_tensor,
)
from torch_reduce_ops._runtime.functions import public

from .composites import packed_attention, padded_attention

_NO_WINDOW = (-1, -1)


def _shared_options(
    name: str, scale: Any, enable_gqa: Any, window_size: Any, softcap: Any, sinks: Any, return_lse: Any
) -> dict[str, Any]:
    """Checks the options that both functions have, and returns them as the operators take them."""
    options = {
        "scale": None if scale is None else as_number(name, "scale", scale),
        "enable_gqa": as_flag(name, "enable_gqa", enable_gqa),
    }
    if window_size is not None and window_size != _NO_WINDOW:
        options["window_size"] = as_ints(name, "window_size", window_size, "a pair of ints")
    if softcap is not None:
        options["softcap"] = as_number(name, "softcap", softcap)
    if sinks is not None:
        options["sinks"] = as_tensor(name, "sinks", sinks)
    if as_flag(name, "return_lse", return_lse):
        options["return_lse"] = True
    return options


def _call(name: str, kernel: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Calls a public operator. Unless a tracer should record it, this calls its kernel, which is quicker."""
    is_traced = torch.compiler.is_compiling() or isinstance(args[0], torch.fx.Proxy)
    if is_traced and "return_lse" not in options:  # A graph cannot hold a varying number of results.
        return getattr(torch.ops.redux, name).default(*args, **options)
    return kernel(*args, **options)


def _options_for_causal_bias(
    bias: Any, query: Tensor, key: Tensor, options: dict[str, Any]
) -> dict[str, Any]:
    """Returns the options with the limit that torch's `CausalBias` stands for. It holds no values."""
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise RuntimeError(
            f"redux::scaled_dot_product_attention: the causal bias is for {bias.seq_len_q} queries and "
            f"{bias.seq_len_kv} keys, but there are {query.shape[-2]} and {key.shape[-2]}"
        )
    if bias.variant.name == "UPPER_LEFT":
        return {**options, "is_causal": True}
    return {**options, "window_size": [options.get("window_size", _NO_WINDOW)[0], 0]}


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
    dropout_p: float = 0.0,
    window_size: Sequence[int] = _NO_WINDOW,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Returns `softmax(query @ key.mT * scale + attn_mask) @ value`, without holding all the scores.

    A query's result depends only on the keys, values and mask entries from its first visible key to its last.
    So it has the same bits in any batch, padded, packed by a mask, and prefilled or decoded. A query that
    sees no key gives zeros.

    Args:
        query: A float tensor of shape `(..., heads, queries, head_size)`. The dims before the last two are
            optional, and are broadcast among the three tensors.
        key: A tensor of shape `(..., heads, keys, head_size)`, in the same dtype.
        value: A tensor of shape `(..., heads, keys, value_size)`, in the same dtype.
        attn_mask: A tensor that broadcasts to `(..., heads, queries, keys)`. A boolean mask is True where a
            key is seen. One in float32 or the query's dtype is added to the scores, and hides a key with
            `-inf` or with a value such as -1e4. torch's `causal_lower_right` is taken too.
        is_causal: Whether query `i` sees only the keys up to `i`. It may be combined with a mask or a window.
        scale: The factor of the scores. The default is `1 / sqrt(head_size)`.
        enable_gqa: Whether `key` and `value` may have fewer heads, each shared by a group of query heads.
        dropout_p: The probability that a weight is dropped. The seeds come from torch's generator.
        window_size: How many keys a query sees to the left and to the right of its own place, or -1 for no
            limit. The last query lines up with the last key, and `(-1, 0)` is causal.
        softcap: If given, a scaled score `x` becomes `softcap * tanh(x / softcap)` before the mask is added.
        sinks: A float tensor of shape `(heads,)`, whose logits join the softmax's denominator.
        return_lse: Whether to return each query's log-sum-exp too.

    Returns:
        A tensor of shape `(..., heads, queries, value_size)`. With `return_lse`, it is followed by a float32
        tensor of shape `(..., heads, queries)`.

    Raises:
        RuntimeError: If the shapes or dtypes do not suit each other, or on a GPU if a head size is over 512.
        TypeError: If the dtype is not a float, or is float64 on a GPU.
        ValueError: If `window_size` or `softcap` is out of range.

    Example:
        >>> q, k, v = torch.randn(3, 1, 8, 100, 64)
        >>> prefilled = redux.scaled_dot_product_attention(q, k, v, is_causal=True)
        >>> decoded = redux.scaled_dot_product_attention(q[:, :, -1:], k, v)
        >>> torch.equal(prefilled[:, :, -1:], decoded)
        True
    """
    name = "scaled_dot_product_attention"
    inputs = as_tensor(name, "query", query), as_tensor(name, "key", key), as_tensor(name, "value", value)
    options = _shared_options(name, scale, enable_gqa, window_size, softcap, sinks, return_lse)
    options["is_causal"] = as_flag(name, "is_causal", is_causal)
    options["dropout_p"] = as_number(name, "dropout_p", dropout_p)
    if type(attn_mask).__name__ == "CausalBias":
        attn_mask, options = None, _options_for_causal_bias(attn_mask, query, key, options)
    return _call(name, padded_attention, *inputs, as_optional_tensor(name, "attn_mask", attn_mask), **options)


@public
def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    scale: float | None = None,
    window_size: Sequence[int] = _NO_WINDOW,
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Returns the attention of sequences that are packed one after another, or whose keys lie in pages.

    Each sequence gets the bits that `scaled_dot_product_attention` gives it alone. Nothing past a sequence's
    length reaches a result, even if it is NaN. A query outside every sequence gives zeros.

    Args:
        query: A float tensor of shape `(all_queries, heads, head_size)`.
        key: A tensor of shape `(all_keys, key_heads, head_size)`, or with a `block_table` a pool of shape
            `(pages, page_size, key_heads, head_size)`.
        value: A tensor with the shape of `key`, except that its last dim is `value_size`.
        cu_seq_q: The offsets of the sequences' queries, as int32 or int64 of shape `(sequences + 1,)`.
        cu_seq_k: The same for the keys. With a `block_table` it is not read, and may be None.
        max_q: A bound on the queries of any sequence.
        max_k: A bound on the keys of any sequence.
        scale: The factor of the scores. The default is `1 / sqrt(head_size)`.
        window_size: How many keys a query sees to the left and to the right of its own place, or -1 for no
            limit. A sequence's last query lines up with its last key, and `(-1, 0)` is causal.
        enable_gqa: Whether `key` and `value` may have fewer heads, each shared by a group of query heads.
        seqused_k: How many keys of each sequence are in use, in the shape `(sequences,)`. A call that has it
            has no gradient.
        block_table: Each sequence's pages, in the shape `(sequences, most_pages)`. It needs `seqused_k`.
        softcap: If given, a scaled score `x` becomes `softcap * tanh(x / softcap)`.
        sinks: A float tensor of shape `(heads,)`, whose logits join the softmax's denominator.
        return_lse: Whether to return each query's log-sum-exp too.

    Returns:
        A tensor of shape `(all_queries, heads, value_size)`. With `return_lse`, it is followed by a float32
        tensor of shape `(heads, all_queries)`.

    Raises:
        RuntimeError: If the shapes or dtypes do not suit each other, offsets decrease, or a sequence is
        longer
            than its bound. On a GPU, bad offsets, lengths and pages trip a device-side assertion instead.
        IndexError: If an offset, a length or a page is out of range.
        ValueError: If the numbers of heads do not suit each other, or an option is out of range.

    Example:
        >>> q, k, v = torch.randn(3, 70, 8, 64)
        >>> offsets = torch.tensor([0, 30, 70], dtype=torch.int32)
        >>> packed = redux.varlen_attn(q, k, v, offsets, offsets, 40, 40)
        >>> alone = redux.scaled_dot_product_attention(*(x[30:].transpose(0, 1) for x in (q, k, v)))
        >>> torch.equal(packed[30:], alone.transpose(0, 1))
        True
    """
    name = "varlen_attn"
    return _call(
        name,
        packed_attention,
        as_tensor(name, "query", query),
        as_tensor(name, "key", key),
        as_tensor(name, "value", value),
        as_tensor(name, "cu_seq_q", cu_seq_q),
        as_optional_tensor(name, "cu_seq_k", cu_seq_k),
        as_int(name, "max_q", max_q),
        as_int(name, "max_k", max_k),
        seqused_k=as_optional_tensor(name, "seqused_k", seqused_k),
        block_table=as_optional_tensor(name, "block_table", block_table),
        **_shared_options(name, scale, enable_gqa, window_size, softcap, sinks, return_lse),
    )
