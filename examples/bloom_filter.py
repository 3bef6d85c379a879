"""Builds a Bloom filter with one bitwise OR over groups."""

import torch

import torch_reduce_ops as redux

device = "cuda" if torch.cuda.is_available() else "cpu"
words, prime = 4096, 2**31 - 1


def places(keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each key, four words and a bit in each."""
    hashes = (keys[:, None] * keys.new_tensor([48271, 69621, 630360016, 742938285]) % prime) ** 2 % prime
    return hashes // 64 % words, 1 << hashes % 64


def contains(bloom: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    word, bit = places(keys)
    return redux.all(bloom[word] & bit, 1)


members, others = torch.randperm(1_000_000, device=device)[:40_000].chunk(2)
word, bit = places(members)
bloom = redux.group_reduce("bitwise_or_reduce", bit.flatten(), word.flatten(), words)
assert contains(bloom, members).all()
print(f"{contains(bloom, others).float().mean():.2%} of other keys are false positives")
