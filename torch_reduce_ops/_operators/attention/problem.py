"""`AttentionProblem`, which describes one attention call to a backend, by its sizes, options and strides.

Its tensors have four dims: the batch, the heads, the rows (queries or keys), and a contiguous last dim.
Packed tensors have a batch of 1, and a pool of pages has its pages as the batch. The exceptions are:

    mask                       (batch, heads, queries, keys), with any strides
    sinks, seeds               (batch, heads)
    statistics and their grad  (batch, heads, 3, queries): the log-sum-exp, the shift and the inverse sum
    sink_terms                 (batch, heads, queries), contiguous: what each query adds to a sink's gradient

A query's weight for a key is `exp(score - shift) * inverse_sum`. The statistics and the sink terms are
float32, or float64 for float64 inputs. Of `statistics_grad`, only the log-sum-exp's part is read.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

# Changing any of these three would change the results' bits.
KEYS_PER_BLOCK = 64
"""The online softmax takes this many keys at a time, counted from the query's first visible key."""
KEYS_PER_SPLIT = 1024
"""The online softmax starts afresh after this many keys, so that the splits can run side by side."""
TERMS_PER_PIECE = 256
"""A gradient's sum starts afresh after this many terms, which keeps a long sum accurate."""

HIGHEST_HIDING_ENTRY = -8192.0
"""No higher entry of a float mask hides a key. It leaves room for a bias that is added to -1e4."""

LARGEST_HEAD_ON_A_GPU = 512

INDEX_BUFFERS = "query_offsets", "key_offsets", "key_lengths", "page_table"
FORWARD_BUFFERS = "query", "key", "value", "mask", "sinks", "seeds", *INDEX_BUFFERS, "out", "statistics"
GRADIENT_BUFFERS = "query_grad", "key_grad", "value_grad", "sink_terms"
BACKWARD_BUFFERS = *FORWARD_BUFFERS, "grad", "statistics_grad", *GRADIENT_BUFFERS
"""The names by which a backend's launches refer to the tensors. An optional tensor is None if it is absent.
In the backward pass, `out` and `statistics` are inputs, and `grad` is the gradient of `out`."""


class Strides(NamedTuple):
    """The strides of a tensor's first three dims, in elements. A dim that is broadcast has 0."""

    batch: int = 0
    head: int = 0
    row: int = 0


class Sequences(NamedTuple):
    """Says where each sequence lies.

    Unless they are packed, sequence s is element s of the batch, and has all its rows. If they are, it has
    the rows from `query_offsets[s]` up to `query_offsets[s + 1]`, and likewise for its keys. `key_lengths`
    may shorten those. With a `page_table`, its key j is in row `j % page_size` of the page
    `page_table[s, j // page_size]`. The four index tensors are contiguous.
    """

    number: int
    is_packed: bool
    queries: int  # The rows of the query tensor.
    keys: int  # The rows of the key tensor, in all its pages.
    most_queries: int  # No sequence may have more than this,
    most_keys: int  # nor more keys than this.
    index_element: torch.dtype = torch.int32  # int32 or int64.
    page_size: int = 0  # 0 without a page table.
    table_width: int = 0  # The entries in each row of the page table.


class Visibility(NamedTuple):
    """Says which keys a query sees. Queries and keys are numbered within their sequence.

    Query i lines up with key `d = i + keys - queries`. It sees key j if `d - left <= j <= d + right`, if
    `j <= i` in a causal call, and if the mask does not hide it. A side of the window that has no limit is
    given as a number that is too large to hide anything.
    """

    is_causal: bool
    left: int
    right: int
    # The dtype of a float mask, which is added to the scores. It is uint8 for a boolean mask, or for no mask.
    mask_element: torch.dtype
    mask_column_stride: int  # The mask's stride from key to key.


class Weighting(NamedTuple):
    """Says how the product of a query and a key becomes a weight."""

    scale: float
    softcap: float  # 0 if there is none.
    sinks_element: torch.dtype  # float32, or the dtype of the queries.
    dropout_threshold: int  # If there are seeds, a weight whose 32-bit hash is below this is dropped,
    dropout_factor: float  # and the others are multiplied by this.


class Attention(NamedTuple):
    """The sizes, options and strides of one call, forward or backward."""

    element: torch.dtype  # The dtype of the queries, keys and values, the result, and their gradients.
    heads: int  # The number of query heads.
    group_size: int  # How many neighbouring heads of queries share one head of keys and values.
    head_size: int  # The last dim of the queries and the keys. It may be 0.
    value_size: int  # The last dim of the values and the result. It may be 0.
    sequences: Sequences  # The query tensor has some rows, but the key tensor may have none.
    visibility: Visibility
    weighting: Weighting
    backward: bool
    query: Strides
    key: Strides
    value: Strides
    out: Strides
    statistics: Strides
    mask: Strides = Strides()
    sinks: Strides = Strides()
    seeds: Strides = Strides()
    grad: Strides = Strides()
    statistics_grad: Strides = Strides()
    query_grad: Strides = Strides()
    key_grad: Strides = Strides()
    value_grad: Strides = Strides()

    @property
    def key_heads(self) -> int:
        return self.heads // self.group_size

    @property
    def batch(self) -> int:
        """The first dim of the query tensor."""
        return 1 if self.sequences.is_packed else self.sequences.number

    @property
    def buffers(self) -> tuple[str, ...]:
        return BACKWARD_BUFFERS if self.backward else FORWARD_BUFFERS


class AttentionProblem(NamedTuple):
    device: torch.device
    attention: Attention
    aligned: bool  # Whether the rows of queries, keys, values and results start and end on 16 bytes.
    present: tuple[str, ...]  # The buffers that are not None.
    has_left_limit: bool  # Whether the call gave the window a left side, even one that hides nothing.
