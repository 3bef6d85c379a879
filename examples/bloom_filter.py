"""Builds a Bloom filter with one call of `group_reduce`.

The filter is an array of 64-bit words, in which each key sets four bits. Many keys set bits in the same word,
so each word is the bitwise OR of a group of bits.
"""

import torch

import torch_reduce_ops as redux

device = "cuda" if torch.cuda.is_available() else "cpu"
WORD_COUNT = 4096
PRIME = 2**31 - 1


def hash_to_bits(keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the indices of four words for each key, and a mask of one bit in each of those words."""
    hashes = (keys[:, None] * keys.new_tensor([48271, 69621, 630360016, 742938285]) % PRIME) ** 2 % PRIME
    return hashes // 64 % WORD_COUNT, 1 << (hashes % 64)


def contains(bloom: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Returns whether all four of each key's bits are set."""
    word_indices, bit_masks = hash_to_bits(keys)
    return redux.all(bloom[word_indices] & bit_masks, dim=1)


members, others = torch.randperm(1_000_000, device=device)[:40_000].chunk(2)
word_indices, bit_masks = hash_to_bits(members)
bloom = redux.group_reduce("bitwise_or_reduce", bit_masks.flatten(), word_indices.flatten(), WORD_COUNT)
assert contains(bloom, members).all()
print(f"{contains(bloom, others).float().mean():.2%} of other keys are false positives")
