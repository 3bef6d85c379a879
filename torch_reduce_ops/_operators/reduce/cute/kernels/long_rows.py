"""Longer rows, or splits of them. A group of lanes reduces a tile of four vectors to a lane; the groups
of a split take its tiles in turn, and meet in shared memory.

Block: (lanes of a group, splits, groups of a split). A group smaller than a warp has a whole row in one tile.
"""

from __future__ import annotations

from cutlass import Int32, Int64

from torch_reduce_ops._backends.cute.dsl.ptx import (
    Value,
    Values,
    divide,
    either,
    grouped,
    joined,
    log2,
    loop,
    smaller,
    when,
)
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer, tree
from torch_reduce_ops._backends.cute.dsl.thread import Thread, shared_memory, sync_block
from torch_reduce_ops._core.geometry import VECTOR_BYTES
from torch_reduce_ops._core.recipe import CHUNK

from ..variants import VECTORS_PER_LANE, Access, LongRows, ReduceArguments
from .results import partial_address, result_address, store_result
from .vectors import gather_vectors, load_vectors, near_an_end, padded


def _reduce_lane(
    v: LongRows,
    r: Reducer,
    t: Thread,
    a: ReduceArguments,
    input: Value,
    row: Value,
    first: Value,
    left: Value,
) -> list[Values]:
    """Reduces each of this lane's vectors of a tile. `left` counts bytes from the element `first`."""
    places = [first + Int64(t.size_x * (i * r.per_vector)) for i in range(VECTORS_PER_LANE)]
    lefts = [left - t.size_x * (i * VECTOR_BYTES) for i in range(VECTORS_PER_LANE)]

    def address_of(place: Value) -> Value:
        if not v.in_runs:
            return row + place * r.size
        run, place = divide(place, a.run_length)
        return row + run * a.run_stride_bytes + place * r.size

    if v.access is Access.ELEMENTS:
        vectors = gather_vectors(r, lambda i, index: address_of(places[i] + Int64(index)), lefts)
    else:
        at = [address_of(place) for place in places]
        vectors = load_vectors(
            r, v.access, at, lefts, lambda: near_an_end(input, a.span_bytes, at[0], at[-1])
        )
    if v.access is Access.SHIFTED:
        words = joined(vectors)

        def with_padding() -> Values:
            return joined([padded(r, *pair) for pair in zip(vectors, lefts, strict=True)])

        vectors = grouped(
            either(lefts[-1] < VECTOR_BYTES, with_padding, lambda: words, words), len(vectors[0])
        )
    return [r.along([vector], r.per_vector, place) for vector, place in zip(vectors, places, strict=True)]


def _combine_slots(r: Reducer, t: Thread, shared: Value, filled: Value, per_tree: Value) -> Values:
    """Trees over `per_tree` slots each, from left to right. Only lane 0 has the total."""
    lanes = smaller(per_tree, filled)
    lanes = Int32(2) << log2(lanes - 1)

    def add_tree(first: Value, total: Values) -> Values:
        subtree = r.fetch_if(shared + (first + t.x) * r.acc_bytes, filled - first - t.x)
        return r.combine(total, r.across_lanes([subtree], lanes)[0])

    return loop(0, filled, per_tree, r.identity, add_tree)


def long_rows(v: LongRows, t: Thread, a: ReduceArguments, input: Value, scratch: Value, out: Value) -> None:
    r = Reducer(v.recipe)
    lanes, group, groups = t.size_x, t.z, t.size_z
    # Spare groups repeat the last split, so that every lane reaches each shuffle and barrier.
    wanted = t.block * Int64(t.size_y) + Int64(t.y)
    item = smaller(wanted, a.rows * a.covered_splits.value - 1)
    row, split = divide(item, a.covered_splits)
    split += a.first_split
    outer, inner = divide(row, a.inner)
    address = input + outer * a.outer_stride_bytes + inner * a.inner_stride_bytes
    start = split * a.split_length
    length = Int32(smaller(a.length - start, a.split_length))
    tile_shift = log2(lanes * (VECTORS_PER_LANE * r.per_vector))
    tiles = ((length - 1) >> tile_shift) + 1
    slots = ((Int32(a.split_length) - 1) >> tile_shift) + 1 if r.ordered else groups
    shared = shared_memory() + t.y * slots * r.acc_bytes
    t.begin_phase(a.first_split)

    def share(slot: Value, total: Values) -> None:
        # With a branch here, the compiler gives lane 0 a copy of the loop to itself.
        r.save_if(shared + slot * r.acc_bytes, total, Int32(1) - t.x)

    def add_tile(tile: Value, total: Values) -> Values:
        offset = (tile << tile_shift) + t.x * r.per_vector
        accs = _reduce_lane(v, r, t, a, input, address, start + Int64(offset), (length - offset) * r.size)
        if not r.ordered:
            return r.combine(total, tree(accs, r.combine))
        total = tree(r.across_lanes(accs, lanes), r.combine)
        share(tile, total)
        return total

    own = add_tile(group, r.identity) if v.one_round else loop(group, tiles, groups, r.identity, add_tile)
    if not r.ordered:
        own = r.across_lanes([own], lanes)[0]
        share(group, own)
    when(slots > 1, sync_block)

    def conclude() -> None:
        filled, per_tree = (tiles, Int32(CHUNK) >> tile_shift) if r.ordered else (groups, groups)
        total = either(filled > 1, lambda: _combine_slots(r, t, shared, filled, per_tree), lambda: own, own)
        writes = (t.x == 0) & (item == wanted)
        when(writes & (a.splits > 1), lambda: r.save(partial_address(r, a, scratch, row, split), total))
        when(
            writes & (a.splits == 1),
            lambda: store_result(r, a, result_address(r, a, out, outer, inner), total),
        )

    when(group == 0, conclude)
