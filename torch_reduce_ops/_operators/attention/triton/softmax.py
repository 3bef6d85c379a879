"""The online softmax of attention's forward pass: its state, and how that is advanced, merged and finished.

docs/attention.md gives the exact steps.
"""

# mypy: disable-error-code="no-untyped-def"
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.elementary import fma, log
from torch_reduce_ops._backends.triton.reducers import multiply, widen

from .arithmetic import HIDDEN, add_weighted, float_from_bits, in_score_units, is_kept, score_exp
from .sequences import head_offset, row_pointers, statistic_pointers, store_rows

_LN_2 = tl.constexpr(math.log(2))


class State(NamedTuple):
    """The softmax of each row of a tile, over some of its keys."""

    row_max: Any  # The largest score.
    row_sum: Any  # The sum of the weights `exp(score - row_max)`.
    total: Any  # The sum of the values times those weights.


@triton.jit
def empty_state(HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    zeros = tl.zeros((HEIGHT,), tl.float32)
    return State(zeros + HIDDEN, zeros, tl.zeros((HEIGHT, WIDTH), tl.float32))


@triton.jit
def shift_of(row_max):
    """Returns what the softmax subtracts from the scores. Subtracting -inf from itself would give NaN."""
    return tl.where(row_max == HIDDEN, 0.0, row_max)


@triton.jit
def _block_sum(weights):
    """Sums each row of a block: neighbours in pairs, then the upper half onto the lower until one is left.

    Every backend adds in this order, whereas `tl.sum` of a whole row would add in an order that depends on
    the tile. The loop is written for blocks of 64: it halves the 32 pair sums four times, which leaves two.
    """
    terms = tl.sum(tl.reshape(weights, (weights.shape[0], weights.shape[1] // 2, 2)), 2)
    for _ in tl.static_range(4):
        terms = tl.sum(tl.reshape(terms, (terms.shape[0], 2, terms.shape[1] // 2)), 1)
    return tl.sum(terms, 1)


@triton.jit
def advance(state, scores, row_max, sees_block, FAST: tl.constexpr):
    """Returns the state after a block of scores, and their weights. `add_values` comes next.

    `row_max` includes the block. Where `sees_block` is false, finite scores get the weight 0.
    """
    shift = shift_of(row_max)
    rescale = score_exp(state.row_max - shift, FAST)
    weights = score_exp(scores - tl.where(sees_block, shift, -HIDDEN)[:, None], FAST)
    row_sum = multiply(state.row_sum, rescale) + _block_sum(weights)
    return State(row_max, row_sum, state.total * rescale[:, None]), weights


@triton.jit
def add_values(state, weights, values, begin, query, seeds, sizes, OPTIONS: tl.constexpr):
    """Returns the state with the weighted values of the block that starts at `begin`, after any dropout."""
    if OPTIONS.dropout:
        key = begin + tl.arange(0, weights.shape[1])[None, :]
        weights = tl.where(is_kept(seeds, query[:, None], key, sizes.dropout_threshold), weights, 0.0)
    return State(state.row_max, state.row_sum, add_weighted(state.total, weights, values, OPTIONS.fast))


@triton.jit
def merge(earlier, later, FAST: tl.constexpr):
    """Returns the state of two ranges of keys together. An empty state on either side changes no bit."""
    row_max = tl.maximum(earlier.row_max, later.row_max)
    shift = shift_of(row_max)
    earlier_factor, later_factor = (
        score_exp(earlier.row_max - shift, FAST),
        score_exp(later.row_max - shift, FAST),
    )
    row_sum = fma(later.row_sum, later_factor, multiply(earlier.row_sum, earlier_factor))
    later_factors = tl.broadcast_to(later_factor[:, None], later.total.shape)
    return State(row_max, row_sum, fma(later.total, later_factors, earlier.total * earlier_factor[:, None]))


@triton.jit
def end_splits(merged, split, is_ending, FAST: tl.constexpr):
    """Merges the split of the rows for which `is_ending` is true, and empties it. Returns both states.

    The other rows merge their total times 0, which gives NaN if it is not finite. The caller finds such rows
    at the end, and computes them again alone.
    """
    ending = State(
        tl.where(is_ending, split.row_max, HIDDEN), tl.where(is_ending, split.row_sum, 0.0), split.total
    )
    total = tl.where(is_ending[:, None], 0.0, split.total)
    going_on = State(
        tl.where(is_ending, HIDDEN, split.row_max), tl.where(is_ending, 0.0, split.row_sum), total
    )
    return merge(merged, ending, FAST), going_on


@triton.jit
def load_sinks(tensors, strides, sequence, head, FAST: tl.constexpr):
    """Returns the score of each row's sink."""
    return in_score_units(
        widen(tl.load(tensors.sinks + head_offset(strides.sinks, sequence, head)), tl.float32), FAST
    )


@triton.jit
def finish(state, tensors, sizes, strides, sequence, head, query, wanted, OPTIONS: tl.constexpr):
    """Adds the sinks to the state of all keys, and stores the wanted rows' results and statistics."""
    if OPTIONS.sinks:
        sinks = load_sinks(tensors, strides, sequence, head, OPTIONS.fast)
        # A sink that is NaN is no maximum, as a score is not, and it spoils the sum instead.
        sink_sum = tl.where(sinks == sinks, 1.0, sinks)
        sink_state = State(tl.where(sinks == sinks, sinks, HIDDEN), sink_sum, tl.zeros_like(state.total))
        state = merge(state, sink_state, OPTIONS.fast)
    is_empty = state.row_sum == 0
    inverse_sum = tl.where(is_empty, 0.0, tl.div_rn(tl.zeros_like(state.row_sum) + 1.0, state.row_sum))
    result = multiply(state.total, inverse_sum[:, None])
    if OPTIONS.dropout:
        result = multiply(result, float_from_bits(sizes.factors.dropout))
    out = row_pointers(tensors.out, strides.out, sequence, head, sequence.query_start + query, OPTIONS.vector)
    store_rows(out, wanted, result, OPTIONS.value_size)

    lse = (multiply(state.row_max, _LN_2) if OPTIONS.fast else state.row_max) + log(state.row_sum)
    statistics = tl.where(is_empty, HIDDEN, lse), shift_of(state.row_max), inverse_sum
    for which in tl.static_range(3):
        pointers = statistic_pointers(tensors.statistics, strides.statistics, sequence, head, query, which)
        tl.store(pointers, statistics[which] + 0.0, wanted)
