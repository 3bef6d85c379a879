"""Spreads the splits of a few queries over the GPU, as decoding needs.

Each split gets a program of `decode_kernel` or `forward_kernel`, which stores its state in a *slot* of
scratch memory. `merge_kernel` then merges those states from left to right, as one program would have. So the
bits are the same.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.pdl import begin_fold

from .arithmetic import HIDDEN
from .query_tiles import QueryTile
from .sequences import cut_to_split, load_rows, sequence_at
from .softmax import State, empty_state, finish, merge
from .spans import Span

_SPLITS_IN_FLIGHT = tl.constexpr(16)  # How many states `merge_kernel` loads at a time.


@triton.jit
def only_split(tile, split):
    """Returns the tile with each row's span cut down to one of its splits, if the splits are spread."""
    first, end = cut_to_split(tile.span.first, tile.span.end, tile.sequence, split)
    span = Span(first, end, tile.span.is_plain, tile.span.highest_hiding)
    return QueryTile(tile.sequence, tile.first_head, tile.head, tile.query, tile.present, span)


@triton.jit
def _state_index(sizes, sequence, split, head, query):
    """Returns the index of some queries' states for one split, in the scratch memory."""
    return ((sequence.first_slot + split).to(tl.int64) * sizes.heads + head) * sizes.spread_queries + query


@triton.jit
def _store_split(state, sequence, split, head, query, active, tensors, sizes):
    WIDTH: tl.constexpr = state.total.shape[1]
    index = _state_index(sizes, sequence, split, head, query)
    tl.store(tensors.split_scalars + 2 * index, state.row_max, active)
    tl.store(tensors.split_scalars + 2 * index + 1, state.row_sum, active)
    tl.store(
        tensors.split_totals + index[:, None] * WIDTH + tl.arange(0, WIDTH), state.total, active[:, None]
    )


@triton.jit
def store_state(state, tile, split, active, tensors, sizes, strides, OPTIONS: tl.constexpr):
    """Stores the results of a tile's active rows, or their state for one split if the splits are spread."""
    # Addresses that depend on `active` are computed only now. Others would be computed first, and spilled.
    head, query = tl.where(active, tile.head, 0), tl.where(active, tile.query, 0)
    if tile.sequence.splits > 0:
        _store_split(state, tile.sequence, split, head, query, active, tensors, sizes)
    else:
        finish(state, tensors, sizes, strides, tile.sequence, head, query, active, OPTIONS)


@triton.jit
def _load_split(sequence, split, head, query, tensors, sizes, WIDTH: tl.constexpr):
    """Returns a stored State, or an empty one past the sequence's last split."""
    index = _state_index(sizes, sequence, split, head, query)
    exists = tl.zeros_like(head) + split < sequence.splits
    row_max = tl.load(tensors.split_scalars + 2 * index, exists, HIDDEN)
    row_sum = tl.load(tensors.split_scalars + 2 * index + 1, exists, 0.0)
    return State(row_max, row_sum, load_rows(tensors.split_totals + index * WIDTH, exists, WIDTH, WIDTH))


@triton.jit
def merge_kernel(tensors, sizes, strides, OPTIONS: tl.constexpr, PDL: tl.constexpr):
    """Merges the spread splits of one query of one head, and stores its result."""
    begin_fold(PDL)
    rows = sizes.heads * sizes.spread_queries
    sequence = sequence_at(tl.program_id(0) // rows, tensors, sizes, False, OPTIONS)
    if (sequence.splits > 0) & (tl.program_id(0) % sizes.spread_queries < sequence.queries):
        row = tl.program_id(0) % rows + tl.zeros((1,), tl.int32)  # It is a tile of one row.
        head, query = row // sizes.spread_queries, row % sizes.spread_queries
        merged = empty_state(1, OPTIONS.value_width)
        for begin in range(0, sequence.splits, _SPLITS_IN_FLIGHT):
            for offset in tl.static_range(_SPLITS_IN_FLIGHT):
                split = _load_split(
                    sequence, begin + offset, head, query, tensors, sizes, OPTIONS.value_width
                )
                merged = merge(merged, split, OPTIONS.fast)
        finish(merged, tensors, sizes, strides, sequence, head, query, row >= 0, OPTIONS)
