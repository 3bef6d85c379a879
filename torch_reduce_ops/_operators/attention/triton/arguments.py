"""The arguments that all of attention's large Triton kernels take, as named tuples.

A kernel's signature is `(tensors, sizes, strides, OPTIONS)`, and it passes these on whole. So a new option
needs a field here, its value in `describe.py`, and the code that acts on it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..problem import Strides


class Tensors(NamedTuple):
    """A pointer to each tensor, or a null pointer. Those up to `sink_terms` are buffers of problem.py."""

    query: Any
    key: Any
    value: Any
    mask: Any
    sinks: Any
    seeds: Any
    page_table: Any
    out: Any
    statistics: Any
    grad: Any
    statistics_grad: Any
    query_grad: Any
    key_grad: Any
    value_grad: Any
    sink_terms: Any
    schedule: Any  # Where each packed sequence lies, and which programs compute it (schedule.py).
    # What masks.py has found out about the mask.
    spans: Any
    query_order: Any
    runs: Any
    query_ranges: Any
    # The state of each split of a query, if the splits are spread over programs (spread.py).
    split_totals: Any
    split_scalars: Any
    # For each query, the four numbers that `query_gradient_kernel` leaves for `key_gradient_kernel`.
    query_records: Any


class Window(NamedTuple):
    """The limits that a query's position puts on its keys, as in Visibility (problem.py)."""

    is_causal: Any
    left: Any
    right: Any


class Factors(NamedTuple):
    """The bits of float32 constants. With `Options.fast`, scores are in units of ln(2) (arithmetic.py)."""

    scale: Any
    score_scale: Any  # It turns a product into a score, if there is no soft cap.
    inverse_softcap: Any
    softcap: Any  # In the scores' units.
    dropout: Any


class Sizes(NamedTuple):
    """The 32-bit integers of a launch. None of them changes the compiled kernel."""

    sequences: Any
    heads: Any
    group_size: Any
    queries: Any  # The rows of the query tensor, and of the key tensor.
    keys: Any
    table_width: Any
    window: Window
    factors: Factors
    dropout_threshold: Any
    mask_heads: Any  # How many distinct matrices the mask has for each element of the batch: 1 or `heads`.
    has_query_order: Any
    band: Any  # How many heads' programs run at about the same time (sequences.py).
    # A sequence with at most `spread_queries` queries may have its splits spread over programs. Without a
    # schedule, every sequence is spread over `splits` programs, or none is and `splits` is 0.
    spread_queries: Any
    splits: Any


class AllStrides(NamedTuple):
    query: Strides
    key: Strides
    value: Strides
    out: Strides
    statistics: Strides
    mask: Strides
    sinks: Strides
    seeds: Strides
    grad: Strides
    statistics_grad: Strides
    query_grad: Strides
    key_grad: Strides
    value_grad: Strides
    mask_column: int


@dataclass(frozen=True)
class Options:
    """What is compiled into a kernel. Nothing here depends on a length, except `one_query`."""

    height: int  # The queries, or the keys, that a program holds.
    step: int  # How many of the other of the two its loop takes at a time.
    head_size: int
    head_width: int  # The head size, padded to a power of two.
    value_size: int
    value_width: int
    vector: int  # Every row starts at a multiple of this many elements.
    packed_heads: int  # How many heads of queries, which all read the same keys, share a tile.
    backward: bool
    fast: bool  # Whether to use the GPU's exp2 and 16-bit weights (arithmetic.py).
    tma: bool  # Whether the copy engine of sm_90 fetches the rows that the loop takes.
    transposed_keys: bool  # Whether `tensors.key` is the copy that transposed_keys.py makes.
    one_query: bool  # Whether no sequence has more than one query.
    packed: bool
    page_size: int  # 0 without pages.
    masked: bool
    windowed: bool  # Whether the window has a left side.
    # Queries share a pass over the keys if their first keys are equal modulo this (query_tiles.py).
    phases: int
    softcap: bool
    sinks: bool
    dropout: bool
    lse_grad: bool

    @property
    def firsts_differ(self) -> bool:
        """Whether the queries of a tile may have different first keys."""
        return (self.masked or self.windowed) and not self.one_query
