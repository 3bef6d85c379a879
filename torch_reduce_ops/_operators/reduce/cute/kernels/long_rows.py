"""The kernel that reduces longer contiguous rows, or *splits* of them, whose totals fold.py then combines.

A *group* of lanes reduces a *tile*, which has four 16-byte vectors per lane. A block has a group's lanes
along x, different splits along y, and the groups of one split along z. A group is smaller than a warp only if
one tile holds the whole row. With 32 lanes, a tile's vectors are shared like this:

    vector   0  1 ... 31 | 32 ... 63 | 64 ... 95 | 96 ... 127
    lane     0  1 ... 31 |  0 ... 31 |  0 ... 31 |  0 ...  31

The groups of a split take its tiles in turn, and leave their totals in *slots* of shared memory, which the
first group then combines. An *ordered* reduction, which is a float sum or product, has one slot per tile,
since it must add each CHUNK elements as a binary tree. Any other reduction has one slot per group.
"""

from __future__ import annotations

from cutlass import Int32, Int64

from torch_reduce_ops._backends.cute.dsl.control import grouped, if_else, if_then, joined, loop
from torch_reduce_ops._backends.cute.dsl.ptx import Value, Values, divide, log2, minimum
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer, tree
from torch_reduce_ops._backends.cute.dsl.thread import Thread, shared_memory, sync_block
from torch_reduce_ops._core.geometry import VECTOR_BYTES
from torch_reduce_ops._core.recipe import CHUNK

from ..variants import VECTORS_PER_LANE, Access, LongRows, ReduceArguments
from .buffers import Buffers
from .vectors import gather_vectors, load_vectors, padded


def _reduce_own_vectors(
    variant: LongRows,
    buffers: Buffers,
    lanes: Value,
    row_address: Value,
    first: Value,
    remaining_bytes: Value,
) -> list[Values]:
    """Returns an accumulator for each of this lane's vectors of a tile.

    The lane's first vector starts at element `first` of the row, and `remaining_bytes` of the split lie from
    there on.
    """
    reducer, args = buffers.reducer, buffers.args
    starts = [first + Int64(lanes * (i * reducer.per_vector)) for i in range(VECTORS_PER_LANE)]
    remaining = [remaining_bytes - lanes * (i * VECTOR_BYTES) for i in range(VECTORS_PER_LANE)]

    def address_of(element: Value) -> Value:
        if not variant.in_runs:
            return row_address + element * reducer.element_bytes
        run, element_in_run = divide(element, args.run_length)
        return row_address + run * args.run_stride_bytes + element_in_run * reducer.element_bytes

    if variant.access is Access.ELEMENTS:
        vectors = gather_vectors(reducer, lambda i, j: address_of(starts[i] + Int64(j)), remaining)
    else:
        sources = [address_of(start) for start in starts]
        vectors = load_vectors(
            reducer, variant.access, sources, remaining, lambda: buffers.near_an_end(sources[0], sources[-1])
        )
    if variant.access is Access.SHIFTED:
        words = joined(vectors)

        def with_padding() -> Values:
            return joined([padded(reducer, *pair) for pair in zip(vectors, remaining, strict=True)])

        passes_the_end = remaining[-1] < VECTOR_BYTES
        vectors = grouped(if_else(passes_the_end, with_padding, lambda: words, words), len(vectors[0]))
    return [reducer.along_row([vectors[i]], reducer.per_vector, starts[i]) for i in range(VECTORS_PER_LANE)]


def _combine_slots(reducer: Reducer, lane: Value, slots: Value, count: Value, per_tree: Value) -> Values:
    """Returns, in lane 0, the total of `count` slots: trees of `per_tree` slots each, from left to right.

    `count` must be at least 2, and `per_tree` from 2 to 32.
    """
    leaves = minimum(per_tree, count)
    # This rounds `leaves` up to a power of two.
    lanes = Int32(2) << log2(leaves - 1)

    def add_tree(first: Value, total: Values) -> Values:
        leaf = reducer.load_if(slots + (first + lane) * reducer.acc_bytes, count - first - lane)
        return reducer.combine(total, reducer.across_lanes([leaf], lanes)[0])

    return loop(0, count, per_tree, reducer.identity, add_tree)


def long_rows(variant: LongRows, thread: Thread, args: ReduceArguments, *addresses: Value) -> None:
    reducer = Reducer(variant.recipe)
    buffers = Buffers(reducer, args, *addresses)
    lane, lanes, group, groups = thread.x, thread.size_x, thread.z, thread.size_z
    # A task is one split of one row. Spare threads repeat the last task, so that they reach every barrier
    # too.
    own_task = thread.block * Int64(thread.size_y) + Int64(thread.y)
    task = minimum(own_task, args.rows * args.phase_splits.value - 1)
    row, split = divide(task, args.phase_splits)
    split += args.first_split
    outer, inner = divide(row, args.inner)
    row_address = buffers.row_address(outer, inner)
    start = split * args.split_length
    length = Int32(minimum(args.length - start, args.split_length))
    tile_shift = log2(lanes * (VECTORS_PER_LANE * reducer.per_vector))
    tiles = ((length - 1) >> tile_shift) + 1
    slot_count = ((Int32(args.split_length) - 1) >> tile_shift) + 1 if reducer.ordered else groups
    slots = shared_memory() + thread.y * slot_count * reducer.acc_bytes
    thread.begin_phase(args.first_split)

    def fill_slot(slot: Value, total: Values) -> None:
        # `1 - lane` is positive only in lane 0. This is a predicated store, since for a branch the compiler
        # would give lane 0 its own copy of the loop.
        reducer.store_if(slots + slot * reducer.acc_bytes, total, Int32(1) - lane)

    def add_tile(tile: Value, total: Values) -> Values:
        offset = (tile << tile_shift) + lane * reducer.per_vector
        first, remaining_bytes = start + Int64(offset), (length - offset) * reducer.element_bytes
        accs = _reduce_own_vectors(variant, buffers, lanes, row_address, first, remaining_bytes)
        if not reducer.ordered:
            return reducer.combine(total, tree(accs, reducer.combine))
        tile_total = tree(reducer.across_lanes(accs, lanes), reducer.combine)
        fill_slot(tile, tile_total)
        return tile_total

    if variant.one_round:
        own = add_tile(group, reducer.identity)
    else:
        own = loop(group, tiles, groups, reducer.identity, add_tile)
    if not reducer.ordered:
        own = reducer.across_lanes([own], lanes)[0]
        fill_slot(group, own)
    if_then(slot_count > 1, sync_block)

    def write_total() -> None:
        count, per_tree = (tiles, Int32(CHUNK) >> tile_shift) if reducer.ordered else (groups, groups)
        total = if_else(
            count > 1, lambda: _combine_slots(reducer, lane, slots, count, per_tree), lambda: own, own
        )
        writes = (lane == 0) & (task == own_task)
        if_then(writes & (args.splits > 1), lambda: reducer.store(buffers.partial_address(row, split), total))
        if_then(writes & (args.splits == 1), lambda: buffers.store_result(outer, inner, total))

    if_then(group == 0, write_total)
