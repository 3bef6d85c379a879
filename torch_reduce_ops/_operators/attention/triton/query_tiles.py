"""Which queries a program holds, and which of them walk the keys together.

Each query counts its blocks of keys from its own first key. So two queries can share their blocks only if
they have the same *phase*, which is the first key modulo the size of a block. Under a causal mask all phases
are equal. Under a sliding window, queries that lie 64 apart have the same phase.

A sequence's queries are therefore ordered by phase, and a *tile* is a stretch of that order, with one row for
each of the heads that read the same keys. A tile that still holds several phases takes several *passes* over
the keys. Each pass computes all the rows, and keeps the results of those that are *active* in it.
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.reducers import INTERPRETED

from .arithmetic import HIDDEN, scores_of
from .sequences import Sequence, cut_to_split, head_offset, load_rows, row_pointers
from .spans import Span, apply_entries, is_inside, keys_in_window, mask_matrix, mask_rows, spans_of

_PAST_ALL_KEYS = tl.constexpr(2**31 - 1)
_SHORTEST_SKIPPED_GAP = tl.constexpr(128)  # In keys. A new pass costs about as much as walking through these.


class QueryTile(NamedTuple):
    """The fields after `first_head` have a value for each row."""

    sequence: Sequence
    first_head: Any
    head: Any
    query: Any
    present: Any  # False for the rows that only pad the last tile.
    span: Span


class KeyRange(NamedTuple):
    """A pass walks the keys [begin, end). Its active rows all see the inner range plainly."""

    begin: Any
    end: Any
    plain_begin: Any
    plain_end: Any
    reads_mask: Any  # Whether any active row's span is not plain.
    has_partial_step: Any  # Whether any active row's span is empty, or is not a whole number of steps.


@triton.jit
def _computed_once(integers):
    """Returns its argument. Without this, Triton would compute it again for each layout that uses it."""
    if INTERPRETED:
        return integers
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [integers], tl.int32, False, 1)


@triton.jit
def _in_window_order(position, sequence, sizes, PHASES: tl.constexpr):
    """Returns the queries at these positions of the order by phase, under a sliding window.

    The queries whose window reaches key 0 come first. From there on, each query's first key is one after that
    of the query before. So they are taken PHASES apart: with 4 phases, 10 queries go 0 4 8, 1 5 9, 2 6, 3 7.
    """
    leading = tl.minimum(
        tl.maximum(sizes.window.left - (sequence.keys - sequence.queries) + 1, 0), sequence.queries
    )
    per_phase = (sequence.queries - leading) // PHASES
    larger_phases = (sequence.queries - leading) % PHASES  # So many phases have one query more.
    rank, in_larger_phases = position - leading, larger_phases * (per_phase + 1)
    # Each division has one divisor for all rows, whose reciprocal is then found only once.
    later_rank = rank - in_larger_phases
    is_in_larger, divisor = later_rank < 0, tl.maximum(per_phase, 1)
    phase = tl.where(is_in_larger, rank // (per_phase + 1), larger_phases + later_rank // divisor)
    turn = tl.where(is_in_larger, rank % (per_phase + 1), later_rank % divisor)
    return tl.where(position < leading, position, leading + phase + turn * PHASES)


@triton.jit
def tile_of(item, tensors, sizes, strides, OPTIONS: tl.constexpr):
    """Returns an item's QueryTile, in which the heads of one query are neighbouring rows."""
    sequence, first_head = item.sequence, item.matrix * OPTIONS.packed_heads
    rows = (item.tile * OPTIONS.height + tl.arange(0, OPTIONS.height)).to(tl.uint32)  # This divides faster.
    query, head = (
        (rows // OPTIONS.packed_heads).to(tl.int32),
        first_head + (rows % OPTIONS.packed_heads).to(tl.int32),
    )
    present = query < sequence.queries
    if not OPTIONS.one_query:
        if OPTIONS.masked:
            order = tensors.query_order + mask_matrix(sizes, strides, sequence, first_head) * sizes.queries
            query = tl.load(order + query, present & (sizes.has_query_order != 0), query)
        elif OPTIONS.windowed:
            query = _computed_once(_in_window_order(query, sequence, sizes, OPTIONS.phases))
    span = spans_of(query, present, tensors, sizes, strides, sequence, first_head, OPTIONS)
    return QueryTile(sequence, first_head, head, query, present, span)


@triton.jit
def tile_pointers(tensor, strides, tile, VECTOR: tl.constexpr):
    """Returns a pointer to each of a tile's rows in a tensor that has a row for each query."""
    return row_pointers(
        tensor, strides, tile.sequence, tile.head, tile.sequence.query_start + tile.query, VECTOR
    )


@triton.jit
def load_queries(tensors, strides, tile, wanted, OPTIONS: tl.constexpr):
    pointers = tile_pointers(tensors.query, strides.query, tile, OPTIONS.vector)
    return load_rows(pointers, wanted, OPTIONS.head_size, OPTIONS.head_width)


@triton.jit
def load_seeds(tensors, strides, tile, OPTIONS: tl.constexpr):
    """Returns the seed of each row's head, as a column. Without dropout it is not used."""
    return tl.load(tensors.seeds + head_offset(strides.seeds, tile.sequence, tile.head), OPTIONS.dropout, 0)[
        :, None
    ]


@triton.jit
def next_pass(span, pending, OPTIONS: tl.constexpr):
    """Returns the pending rows that share a pass with the one whose first key is lowest."""
    if not OPTIONS.firsts_differ:
        return pending
    else:
        sees_keys = pending & (span.first < span.end)
        lowest = tl.min(tl.where(sees_keys, span.first, _PAST_ALL_KEYS))
        active = sees_keys & ((span.first - lowest) % OPTIONS.phases == 0)
        if OPTIONS.masked:
            # Two sequences that a mask has packed may have one phase, and lie far apart. The pass ends before
            # the first query that starts well after the keys of every earlier one.
            first = span.first[:, None]
            is_reached = (span.first[None, :] < first) & (first - _SHORTEST_SKIPPED_GAP < span.end[None, :])
            follows_a_gap = tl.max((is_reached & active[None, :]).to(tl.int32), 1) == 0
            is_cut_off = active & follows_a_gap & (span.first > lowest)
            active &= span.first < tl.min(tl.where(is_cut_off, span.first, _PAST_ALL_KEYS))
        return active | (pending & ~sees_keys)


@triton.jit
def key_range(span, active, OPTIONS: tl.constexpr):
    """Returns the KeyRange of a pass."""
    sees_keys = active & (span.first < span.end)
    end = tl.max(tl.where(sees_keys, span.end, 0))
    begin = tl.min(tl.where(sees_keys, span.first, _PAST_ALL_KEYS))
    begin = tl.minimum(begin, end)
    plain_end = tl.min(tl.where(active, tl.where(sees_keys & span.is_plain, span.end, 0), _PAST_ALL_KEYS))
    plain_begin = tl.max(tl.where(sees_keys, span.first, 0)) if OPTIONS.firsts_differ else begin
    reads_mask = tl.max((sees_keys & ~span.is_plain).to(tl.int32)) if OPTIONS.masked else begin * 0
    has_partial_step = begin * 0 + 1
    if OPTIONS.firsts_differ:
        is_whole = sees_keys & ((span.end - span.first) % OPTIONS.step == 0)
        has_partial_step = tl.max((active & ~is_whole).to(tl.int32))
    return KeyRange(begin, end, plain_begin, plain_end, reads_mask, has_partial_step)


@triton.jit
def key_range_of_tile(item, sizes, OPTIONS: tl.constexpr):
    """Returns the KeyRange of a whole tile whose queries have one first key, and no mask.

    It follows from the first and the last query, which is quicker than comparing all the rows.
    """
    sequence, first_row = item.sequence, item.tile * OPTIONS.height
    last_query = tl.minimum((first_row + OPTIONS.height - 1) // OPTIONS.packed_heads, sequence.queries - 1)
    begin, plain_end = keys_in_window(
        first_row // OPTIONS.packed_heads, sequence.queries, sequence.keys, sizes.window
    )
    end = tl.maximum(keys_in_window(last_query, sequence.queries, sequence.keys, sizes.window)[1], 0)
    begin, end = cut_to_split(begin, end, sequence, item.split)
    zero = begin * 0
    return KeyRange(tl.minimum(begin, end), end, zero, tl.minimum(plain_end, end), zero, zero + 1)


@triton.jit
def step_count(keys, STEP: tl.constexpr):
    """Returns the steps of a pass. There is always one, which changes nothing if all its keys are hidden.

    ptxas would serialize the tensor core instructions of a loop that might not run.
    """
    return tl.maximum(tl.cdiv(keys.end - keys.begin, STEP), 1)


@triton.jit
def _either(a, b):
    return a | b


@triton.jit
def restart_steps(span, active, keys, PERIOD: tl.constexpr, OPTIONS: tl.constexpr):
    """Returns a bit for each step modulo PERIOD keys, set if an active row restarts its sum there."""
    if not OPTIONS.firsts_differ:
        return keys.begin * 0 + 1
    else:
        step = (span.first - keys.begin) % PERIOD // OPTIONS.step
        restarts = active & (span.end - span.first > PERIOD)
        return tl.reduce(tl.where(restarts, 1 << tl.where(restarts, step, 0), 0), 0, _either)


@triton.jit
def is_restart(restarts, step, STEPS_PER_PERIOD: tl.constexpr):
    """Returns the bit of `restart_steps` for one step of a pass."""
    return (restarts >> (tl.cast(step, tl.int32) % STEPS_PER_PERIOD)) & 1 != 0


@triton.jit
def masked_scores(products, begin, keys, tile, tensors, sizes, strides, OPTIONS: tl.constexpr):
    """Returns `scores_of` the step of keys that starts at `begin`, with the mask applied.

    If every span starts where a step does, as in the forward pass, the rows whose span does not reach into
    this step may be left unmasked. That saves masking under a window of whole steps.
    """
    scores, capped = scores_of(products, sizes.factors, OPTIONS)
    is_ending = begin + OPTIONS.step > keys.plain_end
    if OPTIONS.backward:
        is_cut = is_ending | (begin < keys.plain_begin)
    else:
        is_cut = is_ending & (keys.has_partial_step != 0)
    # Nesting these two branches would make Triton compute the softmax twice, in two layouts.
    if is_cut:
        key = begin + tl.arange(0, OPTIONS.step)
        scores = tl.where(
            is_inside(tile.span, key, 1, OPTIONS.backward and OPTIONS.firsts_differ), scores, HIDDEN
        )
    if OPTIONS.masked and keys.reads_mask != 0:
        key = begin + tl.arange(0, OPTIONS.step)
        rows = mask_rows(tensors, strides, tile.sequence, tile.first_head, tile.query)
        scores = apply_entries(scores, rows, key, tile.span, strides, 1, OPTIONS.fast)
    return scores, capped
