"""Where a sequence lies, for attention's Triton kernels, and which part of it each program computes.

A `Sequence` hides whether it is an element of a padded batch, is packed among others, or has its keys in
pages. The other files number its queries and keys from 0, and read and write them through this one.

The work of a launch is a list of *items*. An item is one tile of one *matrix*, which is a head, or several
heads that read the same keys. A tile whose splits are spread over programs has one item for each split.
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.reducers import narrow

from ..problem import KEYS_PER_SPLIT
from .schedule import find_entry, read_entry, tile_count

_SPLIT = tl.constexpr(KEYS_PER_SPLIT)


class Sequence(NamedTuple):
    number: Any
    batch: Any  # Its index along the tensors' first dim.
    query_start: Any  # Its first row in the query tensor.
    queries: Any
    key_start: Any
    keys: Any
    splits: Any  # Over how many programs a tile's splits are spread, or 0 if one program takes them all.
    first_slot: Any  # Where the state of its first split is stored, if they are spread.


class Item(NamedTuple):
    sequence: Sequence
    matrix: Any
    tile: Any
    split: Any


@triton.jit
def sequence_at(number, tensors, sizes, OVER_KEYS: tl.constexpr, OPTIONS: tl.constexpr):
    """Returns a Sequence, for a launch over tiles of queries or of keys.

    If they are packed, the numbers -1 and `sizes.sequences` stand for the rows before and after all
    sequences. Those queries see no keys, and no query sees those keys.
    """
    zero = number * 0
    if OPTIONS.packed:
        entry = read_entry(tensors.schedule, number + 1, sizes.sequences)
        query_start, queries, key_start, keys, splits, first_slot = entry
        is_real = (number >= 0) & (number < sizes.sequences)
        if OVER_KEYS:
            queries = tl.where(is_real, queries, 0)
        else:
            keys = tl.where(is_real, keys, 0)
        return Sequence(number, zero, query_start, queries, key_start, keys, splits, first_slot)
    else:
        first_slot = number * sizes.splits
        return Sequence(number, number, zero, sizes.queries, zero, sizes.keys, sizes.splits, first_slot)


@triton.jit
def _place(index, matrices, tiles, band):
    """Returns the matrix and the tile of an item, in an order that ends with tile 0.

    Under a causal mask the tiles' costs differ, and the GPU is used best if the cheap ones come last. But the
    tiles of one matrix should also run together, since they share rows in the L2 cache. So the matrices are
    taken in *bands* that fit the cache, and each band is taken tile by tile.
    """
    from_the_end = matrices * tiles - 1 - index
    first_matrix = from_the_end // tiles // band * band
    width, within = tl.minimum(band, matrices - first_matrix), from_the_end - first_matrix * tiles
    return first_matrix + within % width, within // width


@triton.jit
def _matrices(sizes, OVER_KEYS: tl.constexpr, OPTIONS: tl.constexpr):
    return sizes.heads // (sizes.group_size if OVER_KEYS else OPTIONS.packed_heads)


@triton.jit
def item_count(tensors, sizes, OVER_KEYS: tl.constexpr, OPTIONS: tl.constexpr):
    """Returns the number of items of packed sequences, which only the schedule knows."""
    return tile_count(tensors.schedule, sizes.sequences, OVER_KEYS) * _matrices(sizes, OVER_KEYS, OPTIONS)


@triton.jit
def item_at(index, tensors, sizes, OVER_KEYS: tl.constexpr, OPTIONS: tl.constexpr):
    """Returns the Item with this index, in a launch over tiles of queries or of keys."""
    matrices = _matrices(sizes, OVER_KEYS, OPTIONS)
    if OPTIONS.packed:
        entry, first_tile, tiles = find_entry(tensors.schedule, index // matrices, sizes.sequences, OVER_KEYS)
        matrix, tile = _place(index - first_tile * matrices, matrices, tiles, sizes.band)
        number = entry - 1
    else:
        rows = sizes.keys if OVER_KEYS else sizes.queries * OPTIONS.packed_heads
        tiles = tl.cdiv(rows, OPTIONS.height) * tl.maximum(sizes.splits, 1)
        matrix, tile = _place(index, sizes.sequences * matrices, tiles, sizes.band)
        number, matrix = matrix // matrices, matrix % matrices
    sequence = sequence_at(number, tensors, sizes, OVER_KEYS, OPTIONS)
    if OVER_KEYS:  # The last keys are the cheapest, since the fewest queries see them.
        return Item(sequence, matrix, tiles - 1 - tile, index * 0)
    else:
        splits = tl.maximum(sequence.splits, 1)
        return Item(sequence, matrix, tile // splits, splits - 1 - tile % splits)


@triton.jit
def cut_to_split(first, end, sequence, split):
    """Returns the part of a range of keys that one program takes. An empty part gets the end 0."""
    first += split * _SPLIT
    end = tl.where(sequence.splits > 0, tl.minimum(end, first + _SPLIT), end)
    return first, tl.where(first < end, end, 0)


@triton.jit
def head_offset(strides, sequence, head):
    return sequence.batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head


@triton.jit
def row_pointers(tensor, strides, sequence, head, row, VECTOR: tl.constexpr):
    """Returns pointers to rows of a tensor. `row` counts from the tensor's first row, not the sequence's."""
    start = tensor + sequence.batch.to(tl.int64) * aligned(strides.batch, VECTOR)
    return (
        start
        + head.to(tl.int64) * aligned(strides.head, VECTOR)
        + row.to(tl.int64) * aligned(strides.row, VECTOR)
    )


@triton.jit
def statistic_pointers(tensor, strides, sequence, head, query, which):
    """Returns pointers to one of the three statistics (problem.py) of some of a sequence's queries."""
    start = tensor + head_offset(strides, sequence, head) + which * tl.cast(strides.row, tl.int64)
    return start + (sequence.query_start + query)


@triton.jit
def query_offsets(sizes, sequence, head, query):
    """Returns the offsets of some queries in a contiguous tensor of shape (batch, heads, queries)."""
    return (sequence.batch.to(tl.int64) * sizes.heads + head) * sizes.queries + sequence.query_start + query


@triton.jit
def load_rows(starts, present, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Loads a row of SIZE elements from each pointer, padded with zeros to WIDTH.

    A row for which `present` is false is not read, and comes back as zeros.
    """
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(starts[:, None] + columns, present[:, None] & (columns < SIZE), 0.0)


@triton.jit
def store_rows(starts, present, values, SIZE: tl.constexpr):
    """Rounds and stores the first SIZE elements of each row for which `present` is true."""
    columns = tl.arange(0, values.shape[1])[None, :]
    # Adding 0.0 turns -0.0 into +0.0. The sign could otherwise depend on how many hidden keys were skipped.
    rounded = narrow(values + 0.0, starts.dtype.element_ty)
    tl.store(starts[:, None] + columns, rounded, present[:, None] & (columns < SIZE))


class Rows(NamedTuple):
    """One head's rows in one sequence, which a loop reads a step at a time."""

    descriptor: Any  # For TMA, the copy engine of sm_90.
    tensor: Any
    strides: Any
    sequence: Sequence
    head: Any
    start: Any  # The sequence's first row in the tensor.
    pages: Any  # The sequence's row of the page table.


@triton.jit
def keys_and_values(key_descriptor, value_descriptor, tensors, sizes, strides, sequence, query_head):
    """Returns the Rows of the keys that a head of queries reads, and of its values."""
    key_head = query_head // sizes.group_size
    pages, start = tensors.page_table + sequence.number.to(tl.int64) * sizes.table_width, sequence.key_start
    keys = Rows(key_descriptor, tensors.key, strides.key, sequence, key_head, start, pages)
    return keys, Rows(value_descriptor, tensors.value, strides.value, sequence, key_head, start, pages)


@triton.jit
def _wide_product(left, right):
    """Multiplies two numbers below 2^32 in one instruction, where any two of 64 bits would take three."""
    return left.to(tl.uint32).to(tl.int64) * tl.cast(right, tl.uint32).to(tl.int64)


@triton.jit
def load_step(
    rows, begin, end, SIZE: tl.constexpr, WIDTH: tl.constexpr, TMA: tl.constexpr, OPTIONS: tl.constexpr
):
    """Loads the step of Rows that starts at `begin`.

    Rows from `end` on are not needed. Plain loads give zeros for them, while TMA loads them anyway.
    """
    VECTOR: tl.constexpr = OPTIONS.vector
    if TMA:
        return tl.reshape(
            rows.descriptor.load([rows.sequence.batch, rows.head, rows.start + begin, 0]),
            (OPTIONS.step, WIDTH),
        )
    else:
        offsets = tl.arange(0, OPTIONS.step)
        present = offsets < end - begin
        if OPTIONS.page_size:
            index = (begin + offsets).to(tl.uint32)
            page = tl.load(rows.pages + (index // OPTIONS.page_size).to(tl.int32), present, 0)
            vectors = _wide_product(page, rows.strides.batch // VECTOR)
            vectors += _wide_product(index % OPTIONS.page_size, rows.strides.row // VECTOR)
            starts = (
                rows.tensor + aligned(rows.head.to(tl.int64) * rows.strides.head, VECTOR) + vectors * VECTOR
            )
        else:
            first = row_pointers(
                rows.tensor, rows.strides, rows.sequence, rows.head, rows.start + begin, VECTOR
            )
            starts = first + offsets * aligned(rows.strides.row, VECTOR)
        return load_rows(starts, present, SIZE, WIDTH)
