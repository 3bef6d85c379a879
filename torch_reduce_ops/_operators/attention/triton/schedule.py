"""The schedule of packed sequences: a table that a small kernel makes from their offsets, before the others.

The host knows only bounds on the lengths. A launch sized by those would be mostly idle if one sequence is
much longer than the rest. So the table numbers the tiles that really exist, and each program looks its own
up. The same kernel checks the offsets and the pages, because an assertion in a large kernel would make the
compiler serialize its tensor core instructions.

The table has an *entry* for each sequence, one before them for the rows that precede the first, and one after
them for the rows that follow the last. It has one row for each of the fields below. The first two fields are
running totals, and have one more value, which is the whole total.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.pdl import begin_launch

from ..problem import KEYS_PER_SPLIT

FIELDS = 8
_FIRST_QUERY_TILE, _FIRST_KEY_TILE, _QUERY_START, _QUERIES, _KEY_START, _KEYS, _SPLITS, _FIRST_SLOT = map(
    tl.constexpr, range(FIELDS)
)
PAGES_PER_PROGRAM = 2048
_PAGES_PER_PROGRAM, _SPLIT = tl.constexpr(PAGES_PER_PROGRAM), tl.constexpr(KEYS_PER_SPLIT)
_WIDTH = tl.constexpr(256)  # How many entries a program reads at a time.


@triton.jit
def _entry_count(sequences):
    return sequences + 2


@triton.jit
def _field(schedule, field, sequences):
    return schedule + field * tl.cast(_entry_count(sequences) + 1, tl.int64)


@triton.jit
def _read_field(schedule, field, entry, sequences):
    return tl.load(_field(schedule, field, sequences) + entry)


@triton.jit
def read_entry(schedule, entry, sequences):
    """Returns the fields that a Sequence (sequences.py) takes from an entry, in its order."""
    return (
        _read_field(schedule, _QUERY_START, entry, sequences),
        _read_field(schedule, _QUERIES, entry, sequences),
        _read_field(schedule, _KEY_START, entry, sequences),
        _read_field(schedule, _KEYS, entry, sequences),
        _read_field(schedule, _SPLITS, entry, sequences),
        _read_field(schedule, _FIRST_SLOT, entry, sequences),
    )


@triton.jit
def _first_tiles(schedule, sequences, OVER_KEYS: tl.constexpr):
    return _field(schedule, _FIRST_KEY_TILE if OVER_KEYS else _FIRST_QUERY_TILE, sequences)


@triton.jit
def tile_count(schedule, sequences, OVER_KEYS: tl.constexpr):
    """Returns how many tiles of queries, or of keys, one head has in all the entries."""
    return tl.load(_first_tiles(schedule, sequences, OVER_KEYS) + _entry_count(sequences))


@triton.jit
def find_entry(schedule, tile, sequences, OVER_KEYS: tl.constexpr):
    """Returns the entry that a tile belongs to, that entry's first tile, and its number of tiles.

    Each round of the search reads evenly spaced entries, and keeps the gap that holds the tile.
    """
    first_tiles, entries = _first_tiles(schedule, sequences, OVER_KEYS), _entry_count(sequences)
    entry, candidates = entries * 0, entries
    while candidates > 1:
        candidates = tl.cdiv(candidates, _WIDTH)
        probes = entry + tl.arange(0, _WIDTH) * candidates
        is_before = tl.load(first_tiles + probes, probes < entries, tile + 1) <= tile
        entry += (tl.sum(is_before.to(tl.int32)) - 1) * candidates
    first_tile = tl.load(first_tiles + entry)
    return entry, first_tile, tl.load(first_tiles + entry + 1) - first_tile


@triton.jit
def _rows_of(offsets, entry, sequences, rows):
    """Returns the first row and the length of some entries, and whether those lie inside the tensor."""
    start = tl.load(offsets + entry - 1, (entry > 0) & (entry <= sequences + 1), 0).to(tl.int64)
    end = tl.load(offsets + entry, entry <= sequences, 0).to(tl.int64)
    end = tl.where(entry == sequences + 1, rows, end)
    return start, end - start, (start >= 0) & (start <= end) & (end <= rows)


@triton.jit
def _check_pages(page_table, key_lengths, program, table_width, page_size, pages):
    """Checks a part of one sequence's row of the page table."""
    parts = tl.cdiv(table_width, _PAGES_PER_PROGRAM)
    sequence, column = (
        program // parts,
        program % parts * _PAGES_PER_PROGRAM + tl.arange(0, _PAGES_PER_PROGRAM),
    )
    is_used = (column < table_width) & (column.to(tl.int64) * page_size < tl.load(key_lengths + sequence))
    page = tl.load(page_table + sequence.to(tl.int64) * table_width + column, is_used, 0)
    tl.device_assert(
        ~is_used | ((page >= 0) & (page < pages)), "redux::varlen_attn: a page is not in the pool"
    )


@triton.jit
def _running_total(counts, earlier):
    """Returns the total before each count, and the total after them all."""
    return earlier + tl.cumsum(counts, 0) - counts, earlier + tl.sum(counts)


@triton.jit
def schedule_kernel(
    query_offsets,  # The index tensors and the next six sizes are those of Sequences (problem.py).
    key_offsets,
    key_lengths,
    page_table,
    schedule,
    sequences,
    queries,
    keys,
    most_queries,
    most_keys,
    page_size,
    table_width,
    packed_heads,
    query_tile_height,
    key_tile_height,
    widest_span,  # No query sees more keys than this.
    spread_queries,  # A sequence with at most this many queries has its splits spread over programs,
    slots,  # as long as the scratch memory, which has this many slots, holds the states of its splits.
    HAS_LENGTHS: tl.constexpr,
    PAGED: tl.constexpr,
    PDL: tl.constexpr,
):
    """The first program checks the offsets and writes the schedule. Any others check the pages."""
    begin_launch(0, PDL)
    if tl.program_id(0) > 0:
        if PAGED:
            _check_pages(
                page_table, key_lengths, tl.program_id(0) - 1, table_width, page_size, keys // page_size
            )
        return
    query_tiles, key_tiles, slots_wanted = sequences * 0, sequences * 0, tl.cast(sequences * 0, tl.int64)
    for begin in range(0, _entry_count(sequences) + 1, _WIDTH):
        entry = begin + tl.arange(0, _WIDTH)
        is_real = (entry > 0) & (entry <= sequences)
        query_start, query_count, are_inside = _rows_of(query_offsets, entry, sequences, queries)
        if PAGED:
            key_start = tl.zeros_like(query_start)
            key_count = tl.where(is_real, key_start + tl.cast(table_width, tl.int64) * page_size, 0)
        else:
            key_start, key_count, keys_are_inside = _rows_of(key_offsets, entry, sequences, keys)
            are_inside &= keys_are_inside
        tl.device_assert(are_inside, "redux::varlen_attn: offsets decrease, or leave their tensor")
        if HAS_LENGTHS:
            room, key_count = key_count, tl.load(key_lengths + entry - 1, is_real, 0).to(tl.int64)
            tl.device_assert(
                (key_count >= 0) & (key_count <= room), "redux::varlen_attn: seqused_k is out of range"
            )
        is_short_enough = ~is_real | ((query_count <= most_queries) & (key_count <= most_keys))
        tl.device_assert(is_short_enough, "redux::varlen_attn: a sequence is longer than max_q or max_k")
        query_count, key_count = query_count.to(tl.int32), key_count.to(tl.int32)

        splits = tl.cdiv(tl.minimum(key_count, widest_span), _SPLIT)
        splits = tl.where(
            is_real & (splits > 1) & (query_count > 0) & (query_count <= spread_queries), splits, 0
        )
        first_slot, slots_wanted = _running_total(splits.to(tl.int64), slots_wanted)
        splits = tl.where(first_slot + splits <= slots, splits, 0)
        tiles = tl.cdiv(query_count * packed_heads, query_tile_height) * tl.maximum(splits, 1)
        first_query_tile, query_tiles = _running_total(tiles, query_tiles)
        first_key_tile, key_tiles = _running_total(tl.cdiv(key_count, key_tile_height), key_tiles)
        fields = (
            first_query_tile,
            first_key_tile,
            query_start,
            query_count,
            key_start,
            key_count,
            splits,
            first_slot,
        )
        for field in tl.static_range(len(fields)):
            pointers = _field(schedule, field, sequences) + entry
            tl.store(pointers, fields[field].to(tl.int32), entry <= _entry_count(sequences))
