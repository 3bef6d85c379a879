"""The kernel of attention's forward pass.

A program holds a tile of queries (query_tiles.py), and walks the blocks of keys that they see with an online
softmax (softmax.py). The softmax starts afresh for each split of 1024 keys. Where there are many queries, one
program walks all the splits, and merges their states as it goes. Where there are few, each split gets a
program of its own (spread.py). Sequences of a single query have a simpler kernel, in decode.py.
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.pdl import begin_launch

from ..problem import KEYS_PER_BLOCK, KEYS_PER_SPLIT
from .arithmetic import HIDDEN, row_products
from .query_tiles import (
    QueryTile,
    is_restart,
    key_range,
    key_range_of_tile,
    load_queries,
    load_seeds,
    masked_scores,
    next_pass,
    restart_steps,
    step_count,
    tile_of,
)
from .sequences import Rows, item_at, item_count, keys_and_values, load_step
from .softmax import add_values, advance, empty_state, end_splits, merge
from .spread import only_split, store_state
from .transposed_keys import load_query_parts, products_with_columns

_BLOCK, _SPLIT = tl.constexpr(KEYS_PER_BLOCK), tl.constexpr(KEYS_PER_SPLIT)
# A row's *stage* says what remains to be done for it.
_DONE, _TO_DO_ALONE, _TO_DO = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class _Work(NamedTuple):
    """What a program keeps through all its passes."""

    tile: QueryTile
    split: Any  # Which split it computes, if they are spread.
    key_rows: Rows
    value_rows: Rows


@triton.jit
def _walk(work, active, keys, tensors, sizes, strides, TMA: tl.constexpr, OPTIONS: tl.constexpr):
    """Returns the State of the active rows over all their keys."""
    tile = work.tile
    # If the passes shared one load of the queries, Triton would lay out shared memory with a gap, and two
    # programs would no longer fit a multiprocessor.
    if OPTIONS.transposed_keys:
        q = load_query_parts(tensors, strides, tile, active, OPTIONS)
    else:
        q = load_queries(tensors, strides, tile, active, OPTIONS)
    restarts, seeds = (
        restart_steps(tile.span, active, keys, _SPLIT, OPTIONS),
        load_seeds(tensors, strides, tile, OPTIONS),
    )
    merged = empty_state(OPTIONS.height, OPTIONS.value_width)
    split = empty_state(OPTIONS.height, OPTIONS.value_width)
    for block in range(step_count(keys, _BLOCK)):
        begin = keys.begin + block * _BLOCK
        if OPTIONS.transposed_keys:
            products = products_with_columns(q, work.key_rows, begin, keys.end, OPTIONS)
        else:
            k = load_step(work.key_rows, begin, keys.end, OPTIONS.head_size, OPTIONS.head_width, TMA, OPTIONS)
            products = row_products(q, k)
        scores, _ = masked_scores(products, begin, keys, tile, tensors, sizes, strides, OPTIONS)
        sees_block = (tile.span.first <= begin) & (begin < tile.span.end) if OPTIONS.firsts_differ else True
        block_max = tl.where(sees_block, tl.max(scores, 1), HIDDEN)
        # The branch uses the scores, so that Triton leaves it after their product. The previous block's
        # second product can then overlap that one.
        if (block >= _SPLIT // _BLOCK) & is_restart(restarts, block, _SPLIT // _BLOCK):
            if OPTIONS.firsts_differ:
                is_ending = (begin - tile.span.first) % _SPLIT == 0
                merged, split = end_splits(merged, split, is_ending, OPTIONS.fast)
            else:
                merged = merge(merged, split, OPTIONS.fast)
                split = empty_state(OPTIONS.height, OPTIONS.value_width)
            row_max = tl.maximum(split.row_max, block_max)
        else:
            row_max = tl.maximum(split.row_max, block_max)
        split, weights = advance(split, scores, row_max, sees_block, OPTIONS.fast)
        v = load_step(work.value_rows, begin, keys.end, OPTIONS.value_size, OPTIONS.value_width, TMA, OPTIONS)
        split = add_values(split, weights, v, begin, tile.query, seeds, sizes, OPTIONS)
    if keys.end - keys.begin > _SPLIT:
        split = merge(merged, split, OPTIONS.fast)
    return split


@triton.jit
def _make_pass(work, active, keys, tensors, sizes, strides, TMA: tl.constexpr, OPTIONS: tl.constexpr):
    """Computes and stores the active rows. Returns those whose totals are not finite."""
    state = _walk(work, active, keys, tensors, sizes, strides, TMA, OPTIONS)
    store_state(state, work.tile, work.split, active, tensors, sizes, strides, OPTIONS)
    return active & ~(tl.abs(tl.sum(state.total, 1) + state.row_sum) < -HIDDEN)


@triton.jit
def _make_passes(
    work, stages, lowest_stage, tensors, sizes, strides, TMA: tl.constexpr, OPTIONS: tl.constexpr
):
    """Makes passes until every row's stage is below `lowest_stage`, and returns the rows' stages then."""
    stage = tl.max(stages)
    while stage >= lowest_stage:
        active = stages == stage
        if stage == _TO_DO:
            active = next_pass(work.tile.span, active, OPTIONS)
        else:
            active &= work.tile.query == tl.max(tl.where(active, work.tile.query, 0))
        keys = key_range(work.tile.span, active, OPTIONS)
        is_spoiled = _make_pass(work, active, keys, tensors, sizes, strides, TMA, OPTIONS)
        stages = tl.where(active, tl.where(is_spoiled, stage - 1, _DONE), stages)
        stage = tl.max(stages)
    return stages


@triton.jit
def _compute_item(index, key_descriptor, value_descriptor, tensors, sizes, strides, OPTIONS: tl.constexpr):
    """Computes a tile in as many passes as it needs.

    A pass multiplies the values that a row does not see by a weight of 0. If such a value is NaN or infinite,
    it spoils the row. So a query whose total is not finite gets a pass of its own, which loads only its keys.
    TMA cannot do that, since it loads whole blocks.
    """
    item = item_at(index, tensors, sizes, False, OPTIONS)
    tile = only_split(tile_of(item, tensors, sizes, strides, OPTIONS), item.split)
    key_rows, value_rows = keys_and_values(
        key_descriptor, value_descriptor, tensors, sizes, strides, tile.sequence, tile.first_head
    )
    work = _Work(tile, item.split, key_rows, value_rows)
    stages = tl.where(tile.present, _TO_DO, _DONE)
    if OPTIONS.tma and not OPTIONS.firsts_differ:  # One pass takes all the rows.
        keys = key_range_of_tile(item, sizes, OPTIONS)
        is_spoiled = _make_pass(work, tile.present, keys, tensors, sizes, strides, True, OPTIONS)
        stages = tl.where(is_spoiled, _TO_DO_ALONE, _DONE)
    elif OPTIONS.tma:
        stages = _make_passes(work, stages, _TO_DO, tensors, sizes, strides, True, OPTIONS)
    _make_passes(work, stages, _TO_DO_ALONE, tensors, sizes, strides, False, OPTIONS)


@triton.jit
def forward_kernel(
    key_descriptor, value_descriptor, tensors, sizes, strides, OPTIONS: tl.constexpr, PDL: tl.constexpr
):
    """Computes one item (sequences.py). For packed sequences, the programs take turns over the items."""
    begin_launch(0, PDL)
    index = tl.program_id(0)
    if OPTIONS.packed:
        items = item_count(tensors, sizes, False, OPTIONS)
        while index < items:
            _compute_item(index, key_descriptor, value_descriptor, tensors, sizes, strides, OPTIONS)
            index += tl.num_programs(0)
    else:
        _compute_item(index, key_descriptor, value_descriptor, tensors, sizes, strides, OPTIONS)
