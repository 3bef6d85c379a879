"""`AttentionProblem`, which describes one attention call to a backend, by its sizes and strides alone.

Its tensors have four dims: the batch, the heads, the rows (queries or keys), and a contiguous last dim. The
mask's dims are the batch, the heads, the queries and the keys, with any strides.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

KEYS_PER_BLOCK = 64
"""The online softmax takes this many keys at a time, counted from the first key that any query of the head
sees. Changing this number would change the results' bits."""

LARGEST_HEAD_ON_A_GPU = 256

FORWARD_BUFFERS = "query", "key", "value", "mask", "out"
BACKWARD_BUFFERS = *FORWARD_BUFFERS, "grad", "query_grad", "key_grad", "value_grad"
"""The names by which a backend's kernel launches refer to the tensors. In the backward pass, `out` is an
input that holds the forward result, and `grad` is that result's gradient."""


class Strides(NamedTuple):
    """The strides of a tensor's first three dims, in elements. A dim that is broadcast has 0."""

    batch: int = 0
    head: int = 0
    row: int = 0


class Attention(NamedTuple):
    """The sizes, options and strides of one call, forward or backward."""

    element: torch.dtype  # The dtype of every tensor but the mask.
    batch: int
    heads: int  # The number of query heads.
    group_size: int  # How many neighbouring heads of queries share one head of keys and values.
    queries: int
    keys: int
    head_size: int  # The last dim of the queries and the keys.
    value_size: int  # The last dim of the values and the result.
    # Query i may see key j only if j < i + causal_offset. The offset is 1 if causal, and otherwise `keys`.
    causal_offset: int
    scale: float
    # The dtype of a float mask, which is added to the scores. It is uint8 for a boolean mask, or for no mask.
    mask_element: torch.dtype
    mask_column_stride: int  # The mask's stride from key to key.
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
    aligned: bool  # Whether every row, except the mask's, starts and ends on a 16-byte boundary.
    has_mask: bool
