"""Attention over tensors of batch, heads, rows and a contiguous last dim, as every backend is handed it."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch

BLOCK = 64
"""Keys are taken this many at a time, counted from the first that any query of the head sees."""

LARGEST_HEAD_ON_A_GPU = 256


class Mask(IntEnum):
    NONE = 0
    BOOLEAN = 1
    ADDITIVE = 2


class Strides(NamedTuple):
    batch: int = 0
    head: int = 0
    row: int = 0


class Attention(NamedTuple):
    """A kernel's tensors are the query, key, value, mask and result; then, backward, the four gradients."""

    element: torch.dtype
    batch: int
    heads: int
    group: int  # Heads of queries to one of keys.
    queries: int
    keys: int
    head_size: int
    value_size: int
    reach: int  # Query i sees no key from i + reach on: 1 if causal.
    scale: float
    masking: Mask
    mask_element: torch.dtype
    mask_column: int
    mask: Strides
    query: Strides
    key: Strides
    value: Strides
    out: Strides
    backward: bool = False
    grad: Strides = Strides()
    query_grad: Strides = Strides()
    key_grad: Strides = Strides()
    value_grad: Strides = Strides()

    @property
    def packed(self) -> int:
        """The heads whose queries may share a tile: they read the same keys, in the same blocks."""
        return 1 if self.mask.head else self.group

    @property
    def masks(self) -> tuple[int, int]:
        """How many masks differ, along the batch and the heads."""
        return self.batch if self.mask.batch else 1, self.heads if self.mask.head else 1


class AttentionProblem(NamedTuple):
    device: torch.device
    attention: Attention
    aligned: bool  # Whether every row, but for the mask's, is whole vectors at an aligned address.
