"""Attention for continuous batching (`generate_batch`), read straight from its paged cache.

Each step packs the new tokens of many requests into one row. It comes with the offsets of the requests, and
with two lists of slots of the cache: `write_index` for the new keys, and `read_index` for all the keys of one
request after another. `transformers` would copy the latter out, and build a dense mask. We give `varlen_attn`
the cache itself, with a table of pages that is picked from `read_index`.

In earlier versions of `transformers` the attention function updates the cache. In 5.27 the model's layer does
so, and hands the keys on to the attention function.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._operators.attention.functions import varlen_attn
from torch_reduce_ops._runtime.covers import Function

from .attention_call import AttentionCall, kernel_options
from .calls import current_call, is_replacing
from .formulas import Formula
from .lazy import is_unused, lazy_tensor, values_of

_PLAIN_ALLOCATORS = "FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator"
_UPDATE_PARAMETERS = "key_states", "value_states", "layer_idx", "kwargs"
_WINDOW = "torch_reduce_ops_window"  # The keyword under which a layer passes its cache's window on.


class _LayerCache(NamedTuple):
    """One layer's part of the cache."""

    keys: Tensor  # In the shape (slots, heads, size).
    values: Tensor
    page_size: int
    group: int  # Which of the lists in `read_index` and `write_index` is this layer's.
    window: int | None  # A sliding layer keeps each request's last keys in a ring of this many slots.
    new_key_marker: int  # In a sliding layer's `read_index`, this stands for a key of the current step.


def _layer_cache(cache: Any, layer: int) -> _LayerCache | None:
    """Returns a layer's part of the cache, or None if it holds something other than keys and values."""
    if not hasattr(cache, "layer_to_allocator"):  # This is the cache of `transformers` 5.17.
        (group, index), window = cache.layer_index_to_group_indices[layer], cache.sliding_windows[layer]
        pools = cache.key_cache[index], cache.value_cache[index]
        return _LayerCache(
            *pools, cache.block_size, group, window if window > 1 else None, cache.sentinel_index
        )
    allocator = cache.layer_to_allocator[layer]
    if type(allocator).__name__ not in _PLAIN_ALLOCATORS or not hasattr(allocator, "_kv_token_views"):
        return None
    keys, values = allocator._kv_token_views[layer]
    window = getattr(allocator, "sliding_window", None)
    return _LayerCache(
        keys, values, allocator.tokens_per_page, allocator.index, window, allocator.sentinel_index
    )


def _of_layer(keywords: dict[str, Any], window: int | None, *names: str) -> Any:
    """Returns the keyword with one of these names. It may be a dict with a value for each type of layer."""
    value = next(keywords[name] for name in names if name in keywords)
    return value["sliding_attention" if window else "full_attention"] if isinstance(value, dict) else value


def _store(
    cache: _LayerCache, key: Tensor, value: Tensor, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor] | None:
    """Writes the new keys and values, and returns lazy copies of all those that the step reads.

    It does nothing and returns None where the cache must be copied. That is so in a ring that gets several
    keys of one request, since they would overwrite keys that are still needed.
    """
    reads, writes = keywords["read_index"][cache.group], keywords["write_index"][cache.group]
    most_queries = _of_layer(keywords, None, "max_length_q", "max_seqlen_q")
    if torch.compiler.is_compiling() or not len(reads) or (cache.window and most_queries > 1):
        return None
    for pool, new in (cache.keys, key), (cache.values, value):
        pool.index_copy_(0, writes, new[0].transpose(0, 1))
    if cache.window:
        reads = reads.masked_scatter(reads == cache.new_key_marker, writes)

    def lazy_copy(pool: Tensor) -> Tensor:
        shape = 1, pool.shape[1], len(reads), pool.shape[2]
        copy = lazy_tensor(shape, pool.dtype, pool.device, lambda: pool[reads].transpose(0, 1)[None])
        copy.pages = pool, 1 if cache.window else cache.page_size, reads  # type: ignore[attr-defined]
        return copy

    return lazy_copy(cache.keys), lazy_copy(cache.values)


def _check_first_update(layer: int) -> None:
    """Refuses a model that attends twice with one layer's cache, and so overwrites its own keys."""
    if (call := current_call()) is not None:
        if layer in call.updated_layers:
            raise RuntimeError(
                "generate_batch would give wrong results for this model, which attends twice with one "
                "layer of the cache. Use generate."
            )
        call.updated_layers.append(layer)


def without_a_copy(update: Function) -> Function:
    """Wraps the cache's `update`, for the versions in which it takes all of a step's keywords."""

    @functools.wraps(update)
    def store_or_update(cache: Any, *args: Any, **named: Any) -> Any:
        arguments = {**dict(zip(_UPDATE_PARAMETERS, args, strict=False)), **named}
        keywords = arguments.get("kwargs")
        if not (is_replacing() and isinstance(keywords, dict)):
            return update(cache, *args, **named)
        _check_first_update(arguments["layer_idx"])
        has_pages_already = keywords.get("block_table") is not None
        layer_cache = None if has_pages_already else _layer_cache(cache, arguments["layer_idx"])
        if layer_cache is None:
            return update(cache, *args, **named)
        keywords[_WINDOW] = layer_cache.window
        stored = _store(layer_cache, arguments["key_states"], arguments["value_states"], keywords)
        return update(cache, *args, **named) if stored is None else stored

    return store_or_update


@functools.cache
def _update_takes_keywords(cache_type: Any) -> bool:
    """Whether the cache's `update` takes all of a step's keywords, as it does from `transformers` 5.19 on."""
    return "kwargs" in inspect.signature(cache_type.update).parameters


def _update_cache(
    layer: int, key: Tensor, value: Tensor, keywords: dict[str, Any]
) -> tuple[Any, Any, int | None]:
    """Updates the cache in the versions that leave that to us. Returns the keys, values and window."""
    cache = keywords["cache"]
    cache_type: type = type(cache)
    if _update_takes_keywords(cache_type):  # `without_a_copy` then does the work.
        key, value = cache.update(key, value, layer, keywords)
        return key, value, keywords.get(_WINDOW)
    layer_cache = _layer_cache(cache, layer)
    assert layer_cache is not None
    _check_first_update(layer)
    stored = _store(layer_cache, key, value, keywords)
    if stored is None:
        copies = cache.update(key, value, layer, keywords["read_index"], keywords["write_index"])
        return copies[0].transpose(0, 1)[None], copies[1].transpose(0, 1)[None], layer_cache.window
    return *stored, layer_cache.window


def _pages_of(key: Any, value: Any, offsets: Tensor, most_keys: int) -> dict[str, Tensor]:
    """Returns the keywords by which `varlen_attn` reads two lazy copies from where they lie in the cache."""
    (keys, page_size, reads), values = key.pages, value.pages[0]
    # The table's entries past a request's last page are not read.
    page_starts = offsets[:-1, None] + torch.arange(0, most_keys, page_size, device=reads.device)
    slots = min(len(keys), len(values)) // page_size * page_size
    return {
        "key": keys[:slots].unflatten(0, (-1, page_size)),
        "value": values[:slots].unflatten(0, (-1, page_size)),
        "seqused_k": offsets.diff(),
        "block_table": reads[page_starts.clamp_(max=len(reads) - 1)] // page_size,
    }


def attend(call: AttentionCall, formula: Formula) -> Tensor:
    """Returns the result of one step's attention, in the shape (1, tokens, heads, size)."""
    key, value, keywords = call.key, call.value, call.keywords
    if keywords.get("cache") is not None:
        key, value, window = _update_cache(call.module.layer_idx, key, value, keywords)
    else:
        window = keywords.get(_WINDOW, keywords.get("sliding_window"))
    offsets = _of_layer(keywords, window, "cu_seq_lens_k")
    most_keys = _of_layer(keywords, window, "max_length_k", "max_seqlen_k")
    if (model_call := current_call()) is not None:
        model_call.check_length(most_keys)
    options = kernel_options(call, formula)
    if is_unused(key) and is_unused(value):
        options |= _pages_of(key, value, offsets, most_keys)
    else:
        options |= {"key": values_of(key)[0].transpose(0, 1), "value": values_of(value)[0].transpose(0, 1)}
    result: Tensor = varlen_attn(
        call.query[0].transpose(0, 1),
        cu_seq_q=keywords["cu_seq_lens_q"],
        cu_seq_k=offsets,
        max_q=_of_layer(keywords, window, "max_length_q", "max_seqlen_q"),
        max_k=most_keys,
        window_size=(window - 1 if window else -1, 0),
        **options,
    )
    return result[None]
