"""`AttentionProblem`, which every backend is handed.

Its tensors have four dims: the batch, the heads, the rows (queries or keys), and a contiguous last dim. The
mask's are the batch, the heads, the queries and the keys, with any strides.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

KEYS_PER_BLOCK = 64
"""Keys are taken this many at a time, counted from the first that any query of the head sees."""

LARGEST_HEAD_ON_A_GPU = 256

FORWARD_BUFFERS = "query", "key", "value", "mask", "out"
BACKWARD_BUFFERS = *FORWARD_BUFFERS, "grad", "query_grad", "key_grad", "value_grad"
"""The buffers of a backend's program. Backward, `out` is the forward's result, and `grad` is its gradient."""


class Strides(NamedTuple):
    """The strides of a tensor's first three dims, in elements. A dim that is broadcast has 0."""

    batch: int = 0
    head: int = 0
    row: int = 0


class Attention(NamedTuple):
    """The sizes, options and strides of one call, forward or backward."""

    element: torch.dtype
    batch: int
    heads: int  # Of the queries.
    group_size: int  # How many neighbouring heads of queries share one head of keys and values.
    queries: int
    keys: int
    head_size: int  # The last dim of the queries and the keys.
    value_size: int  # The last dim of the values and the result.
    causal_offset: int  # Query i sees no key from i + causal_offset on. It is 1 if causal, and else `keys`.
    scale: float
    mask_element: torch.dtype  # A float mask is added to the scores. It is uint8 for a boolean one, or none.
    mask_column_stride: int
    backward: bool
    query: Strides
    key: Strides
    value: Strides
    out: Strides
    mask: Strides = Strides()
    grad: Strides = Strides()
    query_grad: Strides = Strides()
    key_grad: Strides = Strides()
    value_grad: Strides = Strides()

    @property
    def key_heads(self) -> int:
        return self.heads // self.group_size

    @property
    def buffers(self) -> tuple[str, ...]:
        return BACKWARD_BUFFERS if self.backward else FORWARD_BUFFERS


class AttentionProblem(NamedTuple):
    device: torch.device
    attention: Attention
    aligned: bool  # Whether every row, except the mask's, is whole 16-byte vectors at an aligned address.
    has_mask: bool
