"""The kernel of attention's forward pass for sequences of one query each, which is decoding.

It takes the same steps as forward.py, and so has the same bits. But a tile's rows are the heads of a single
query, and all see the same keys. So it needs one pass, and its loop over a split has no branch for merging.
A short loop matters, because with few sequences the whole call waits for one program to walk its split.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.pdl import begin_launch

from ..problem import KEYS_PER_BLOCK, KEYS_PER_SPLIT
from .arithmetic import row_products
from .query_tiles import key_range, key_range_of_tile, load_queries, load_seeds, masked_scores, tile_of
from .sequences import item_at, item_count, keys_and_values, load_step
from .softmax import add_values, advance, empty_state, merge
from .spread import only_split, store_state

_BLOCK, _SPLIT = tl.constexpr(KEYS_PER_BLOCK), tl.constexpr(KEYS_PER_SPLIT)


@triton.jit
def _walk_split(first, keys, tile, tensors, sizes, strides, OPTIONS: tl.constexpr):
    """Returns the State of the split that starts at the key `first`."""
    key_rows, value_rows = keys_and_values(
        tensors.key, tensors.value, tensors, sizes, strides, tile.sequence, tile.first_head
    )
    q = load_queries(tensors, strides, tile, tile.present, OPTIONS)
    seeds = load_seeds(tensors, strides, tile, OPTIONS)
    state, end = empty_state(OPTIONS.height, OPTIONS.value_width), tl.minimum(first + _SPLIT, keys.end)
    for block in range(tl.maximum(tl.cdiv(end - first, _BLOCK), 1)):
        begin = first + block * _BLOCK
        k = load_step(key_rows, begin, end, OPTIONS.head_size, OPTIONS.head_width, False, OPTIONS)
        scores, _ = masked_scores(row_products(q, k), begin, keys, tile, tensors, sizes, strides, OPTIONS)
        row_max = tl.maximum(state.row_max, tl.max(scores, 1))
        state, weights = advance(state, scores, row_max, True, OPTIONS.fast)
        v = load_step(value_rows, begin, end, OPTIONS.value_size, OPTIONS.value_width, False, OPTIONS)
        state = add_values(state, weights, v, begin, tile.query, seeds, sizes, OPTIONS)
    return state


@triton.jit
def _decode_item(index, tensors, sizes, strides, OPTIONS: tl.constexpr):
    item = item_at(index, tensors, sizes, False, OPTIONS)
    tile = only_split(tile_of(item, tensors, sizes, strides, OPTIONS), item.split)
    if OPTIONS.masked:
        keys = key_range(tile.span, tile.present, OPTIONS)
    else:
        keys = key_range_of_tile(item, sizes, OPTIONS)
    if OPTIONS.page_size:  # Sequences that share pages may have too many splits for them all to be spread.
        state = empty_state(OPTIONS.height, OPTIONS.value_width)
        for first in range(keys.begin, keys.end, _SPLIT):
            split = _walk_split(first, keys, tile, tensors, sizes, strides, OPTIONS)
            state = merge(state, split, OPTIONS.fast)
    else:
        state = _walk_split(keys.begin, keys, tile, tensors, sizes, strides, OPTIONS)
    store_state(state, tile, item.split, tile.present, tensors, sizes, strides, OPTIONS)


@triton.jit
def decode_kernel(tensors, sizes, strides, OPTIONS: tl.constexpr, PDL: tl.constexpr):
    """Computes one item (sequences.py). For packed sequences, the programs take turns over the items."""
    begin_launch(0, PDL)
    index = tl.program_id(0)
    if OPTIONS.packed:
        items = item_count(tensors, sizes, False, OPTIONS)
        while index < items:
            _decode_item(index, tensors, sizes, strides, OPTIONS)
            index += tl.num_programs(0)
    else:
        _decode_item(index, tensors, sizes, strides, OPTIONS)
