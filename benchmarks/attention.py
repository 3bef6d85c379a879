"""The attention suites: decoding, prefill, packed training, windows, dropout, and the CPU's cases.

Each suite is a function that lists its cases, and `attention_timing.py` times them. The inputs are bfloat16
on a GPU and float32 on the CPU.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_reduce_ops

from .attention_peers import dense_peers, efficient, flash_with_window, torch_varlen
from .attention_timing import AttentionCase, Target, random_operand
from .cliff_calls import Pass


class Heads(NamedTuple):
    """A model's numbers of query heads and key heads, and the size of each head."""

    query: int
    key: int
    size: int

    def __str__(self) -> str:
        return f"{self.query}/{self.key} heads of {self.size}"


_LLAMA, _UNGROUPED, _GPT2 = Heads(32, 8, 128), Heads(32, 32, 128), Heads(12, 12, 64)
_DECODING_TARGET = Target(ratio=1.35, spare_microseconds=8)
_PAGE_SIZES = (16, 256)
_LARGEST_FLASH_HEAD = 256

# These give the heads, the number of sequences, and the length of each.
_DECODING = [
    *((_LLAMA, 1, length) for length in (1024, 4096, 32768, 131072)),
    *((_LLAMA, 4, length) for length in (1024, 16384, 131072)),
    *((_LLAMA, 16, length) for length in (1024, 8192, 65536)),
    *((_LLAMA, 64, length) for length in (2048, 16384)),
    *((_LLAMA, 256, length) for length in (1024, 4096)),
]
_DECODING_NOT_TUNED_ON = [
    (Heads(28, 4, 128), 3, 5000),  # Qwen2.5-7B
    (Heads(64, 8, 128), 23, 11111),  # Llama-3-70B
    (Heads(24, 8, 128), 1, 77777),  # Llama-3.2-3B
    (Heads(32, 4, 128), 150, 1300),  # Qwen3-30B-A3B
    (Heads(64, 8, 64), 7, 20500),  # gpt-oss-20b
    (Heads(16, 8, 256), 10, 3333),  # Gemma-3-12B
]
_PREFILL = [
    (_UNGROUPED, 8, 1024),
    (_UNGROUPED, 2, 4096),
    (_LLAMA, 2, 4096),
    (_LLAMA, 1, 16384),
    (Heads(32, 8, 64), 4, 3000),
    (Heads(16, 8, 256), 2, 4096),
    (Heads(8, 8, 512), 1, 4096),
]
_DROPOUT = [(_GPT2, 16, 1024), (_UNGROUPED, 2, 4096)]
_PREFILL_ON_THE_CPU = [*((_GPT2, 1, length) for length in (16, 64, 256, 1024)), (Heads(8, 2, 128), 1, 2500)]
_DECODING_ON_THE_CPU = [
    (_GPT2, 1, 128),
    (_GPT2, 1, 1024),
    (_GPT2, 8, 1024),
    (Heads(9, 3, 64), 1, 3000),
    (_LLAMA, 1, 8192),
]

# These give the length of one long sequence, and the number of short ones beside it.
_SKEWED = [(32768, 63), (131072, 63)]
# These give the heads, the number of sequences, and the tokens of all of them together.
_PACKED = [(_LLAMA, 9, 16384), (_LLAMA, 64, 16384), (_UNGROUPED, 9, 16384), (Heads(32, 8, 64), 24, 20000)]
# These give the heads and the window of gpt-oss-20b, Gemma-3-27B and Mistral-7B.
_WINDOWS = [(Heads(64, 8, 64), 128), (Heads(32, 16, 128), 1024), (_LLAMA, 4096)]
_QUERIES_PAST_THE_WINDOW = 8192


def _dense_inputs(device: torch.device, heads: Heads, batch: int, queries: int, keys: int) -> list[Tensor]:
    query = random_operand(device, batch, heads.query, queries, heads.size)
    return [query, *(random_operand(device, batch, heads.key, keys, heads.size) for _ in range(2))]


def _packed_inputs(
    device: torch.device, heads: Heads, query_counts: Sequence[int], key_counts: Sequence[int]
) -> list[Tensor]:
    """Returns a query, a key and a value, and the offsets of the queries and of the keys."""
    query = random_operand(device, sum(query_counts), heads.query, heads.size)
    key, value = (random_operand(device, sum(key_counts), heads.key, heads.size) for _ in range(2))
    offsets = [
        torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)
        for counts in (query_counts, key_counts)
    ]
    return [query, key, value, *offsets]


def _dense(query: Tensor, key: Tensor, value: Tensor, *unused: Tensor, **options: Any) -> Any:
    return torch_reduce_ops.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)


def _masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Any:
    return _dense(query, key, value, attn_mask=mask)


def _packed(*tensors: Any, **options: Any) -> Any:
    return torch_reduce_ops.varlen_attn(*tensors, enable_gqa=True, **options)


def _paged_decoder(device: torch.device, batch: int, length: int, page_size: int) -> Callable[..., Any]:
    """Returns a function that decodes from shuffled pages. Its pools are views of the dense inputs."""
    page_count, pages_of_a_sequence = batch * length // page_size, -(-length // page_size)
    # If the length is no multiple of the page size, the pool lacks a few pages, so some are used twice.
    pages = torch.randperm(batch * pages_of_a_sequence, dtype=torch.int32, device=device) % page_count
    cu_seq_q = torch.arange(batch + 1, dtype=torch.int32, device=device)
    paging = {
        "seqused_k": torch.full((batch,), length, dtype=torch.int32, device=device),
        "block_table": pages.view(batch, pages_of_a_sequence),
    }

    def as_pool(dense: Tensor) -> Tensor:
        tokens = dense.view(batch * length, dense.shape[1], dense.shape[3])
        return tokens[: page_count * page_size].view(page_count, page_size, *tokens.shape[1:])

    def decode(query: Tensor, key: Tensor, value: Tensor) -> Any:
        return _packed(query.squeeze(2), as_pool(key), as_pool(value), cu_seq_q, None, 1, length, **paging)

    return decode


def _uniform_decoding(
    sizes: Sequence[tuple[Heads, int, int]], device: torch.device
) -> Iterator[AttentionCase]:
    """Lists batches whose sequences have one length. The peers always get the dense layout."""
    for heads, batch, length in sizes:
        paged = {f", pages of {size}": _paged_decoder(device, batch, length, size) for size in _PAGE_SIZES}
        yield AttentionCase(
            f"decode {batch}x{length}, {heads}",
            partial(_dense_inputs, device, heads, batch, 1, length),
            {", dense": _dense, **paged},
            dense_peers(device),
            target=_DECODING_TARGET,
        )


def _decoding(device: torch.device) -> Iterator[AttentionCase]:
    yield from _uniform_decoding(_DECODING, device)
    for longest, short_count in _SKEWED:
        lengths = random.Random(0).choices(range(100, 1025), k=short_count)
        lengths.insert(short_count // 2, longest)
        bounds = {"max_q": 1, "max_k": longest}
        yield AttentionCase(
            f"decode {longest} among {short_count} short, {_LLAMA}",
            partial(_packed_inputs, device, _LLAMA, [1] * len(lengths), lengths),
            {", packed": partial(_packed, **bounds)},
            {"flash": partial(torch_varlen, **bounds, is_causal=False)},
            target=_DECODING_TARGET,
        )


def _decoding_not_tuned_on(device: torch.device) -> Iterator[AttentionCase]:
    """Lists odd sizes, which show whether the tuning holds beyond the cases that guided it."""
    return _uniform_decoding(_DECODING_NOT_TUNED_ON, device)


def _causal_case(
    title: str, sizes: tuple[Heads, int, int], device: torch.device, passes: Sequence[Pass], **options: Any
) -> AttentionCase:
    heads, batch, length = sizes
    peers = dense_peers(device, is_causal=True, **options)
    if heads.size > _LARGEST_FLASH_HEAD:
        peers["efficient"] = partial(efficient, is_causal=True, **options)
    return AttentionCase(
        f"{title} {batch}x{length}, {heads}",
        partial(_dense_inputs, device, heads, batch, length, length),
        {", causal": partial(_dense, is_causal=True, **options)},
        peers,
        passes,
    )


def _prefill(device: torch.device) -> Iterator[AttentionCase]:
    for sizes in _PREFILL:
        yield _causal_case("prefill", sizes, device, (Pass.FORWARD, Pass.BACKWARD))


def _dropout(device: torch.device) -> Iterator[AttentionCase]:
    for sizes in _DROPOUT:
        yield _causal_case("dropout", sizes, device, (Pass.FORWARD, Pass.BOTH), dropout_p=0.1)


def _packed_training(device: torch.device) -> Iterator[AttentionCase]:
    """Lists rows of tokens that are cut into causal sequences at random places."""
    for heads, count, tokens in _PACKED:
        cuts = sorted(random.Random(0).sample(range(1, tokens), count - 1))
        lengths = [end - start for start, end in itertools.pairwise([0, *cuts, tokens])]
        bounds = {"max_q": max(lengths), "max_k": max(lengths)}
        yield AttentionCase(
            f"{count} sequences in {tokens} tokens, {heads}",
            partial(_packed_inputs, device, heads, lengths, lengths),
            {", causal": partial(_packed, **bounds, window_size=(-1, 0))},
            {"varlen_attn": partial(torch_varlen, **bounds, is_causal=True)},
            (Pass.FORWARD, Pass.BOTH),
        )


def _window_inputs(device: torch.device, heads: Heads, queries: int, keys: int, window: int) -> list[Tensor]:
    """Returns a query, a key, a value, and the boolean mask that is equivalent to the window."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device)
    mask.tril_(keys - queries).triu_(keys - queries - window + 1)
    return [*_dense_inputs(device, heads, 1, queries, keys), mask]


def _windows(device: torch.device) -> Iterator[AttentionCase]:
    """Lists prefills of a whole sequence, and of only the queries whose windows are full."""
    for heads, window in _WINDOWS:
        keys = window + _QUERIES_PAST_THE_WINDOW
        for queries in (keys, _QUERIES_PAST_THE_WINDOW):
            yield AttentionCase(
                f"window of {window}, {queries} queries, {keys} keys, {heads}",
                partial(_window_inputs, device, heads, queries, keys, window),
                {", by window_size": partial(_dense, window_size=(window - 1, 0)), ", by mask": _masked},
                {"flash": partial(flash_with_window, window=window)},
            )


def _cpu_sizes(device: torch.device) -> Iterator[AttentionCase]:
    for sizes in _PREFILL_ON_THE_CPU:
        yield _causal_case("prefill", sizes, device, (Pass.FORWARD,))
    for heads, batch, length in _DECODING_ON_THE_CPU:
        make = partial(_dense_inputs, device, heads, batch, 1, length)
        yield AttentionCase(
            f"decode {batch}x{length}, {heads}", make, {", dense": _dense}, dense_peers(device)
        )


ATTENTION_SUITES: dict[str, Callable[[torch.device], Iterator[AttentionCase]]] = {
    "attention-decoding": _decoding,
    "attention-decoding-odd": _decoding_not_tuned_on,
    "attention-prefill": _prefill,
    "attention-packed": _packed_training,
    "attention-windows": _windows,
    "attention-dropout": _dropout,
    "attention-cpu": _cpu_sizes,
}


def attention_suites_for(device_type: str) -> list[str]:
    """Returns the suites that `attention` stands for, which are those whose sizes suit the device."""
    return [name for name in ATTENTION_SUITES if (name == "attention-cpu") == (device_type == "cpu")]
