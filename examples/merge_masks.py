"""Merges bit masks with `bitwise_or_reduce`, as a server does for decoding that follows a grammar.

A request can be in several states of its grammar at once, and each state allows some tokens. The request may
produce any token that at least one of its states allows.
"""

import torch

import torch_reduce_ops as redux

device = "cuda" if torch.cuda.is_available() else "cpu"
requests, states, vocabulary = 16, 4, 32000
allowed = torch.rand(requests, states, vocabulary, device=device) < 0.01


def to_words(flags: torch.Tensor) -> torch.Tensor:
    """Packs every 64 bools of the last dim into the bits of one int64."""
    bits = flags.unflatten(-1, (-1, 64)).long() << torch.arange(64, device=device)
    return redux.bitwise_or_reduce(bits, dim=-1)


merged = redux.bitwise_or_reduce(to_words(allowed), dim=1)
assert torch.equal(merged, to_words(allowed.any(dim=1)))
print(f"merged {states} masks for each of {requests} requests into {tuple(merged.shape)} words")
