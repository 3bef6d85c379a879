"""The fold kernel, which combines the partial totals of each long row into the row's result.

Another kernel has cut each row into *splits*, and reduced each split to a *partial* (`reduce/splits.py`). An
*ordered* reduction, which is a float sum or product, must add the splits of each *chunk* of 8192 elements as
a binary tree, and then add the chunks from left to right.

A block has the threads of one row along x, and several rows along y. The number of threads per row is a power
of two, and at least the number of splits per chunk. They load the partials in rounds. In an ordered
reduction, they make each chunk's tree by shuffles, and pass the chunks' totals through *slots* of shared
memory to the row's first thread, which adds them in turn.

A very long row is folded by several launches, called *phases*. A launch that stops short of the row's end
leaves the running total in its last partial, and the next launch starts from that.
"""

from __future__ import annotations

from functools import partial

from cutlass import Int32, Int64

from torch_reduce_ops._backends.cute.dsl.control import if_else, if_then, joined, loop
from torch_reduce_ops._backends.cute.dsl.memory import load
from torch_reduce_ops._backends.cute.dsl.ptx import Value, Values, clamp, divide, log2, minimum, select
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer, tree
from torch_reduce_ops._backends.cute.dsl.thread import Thread, shared_memory, sync_block
from torch_reduce_ops._backends.gpu import WARP
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..variants import Fold, ReduceArguments
from .buffers import Buffers


def _add_in_turn(reducer: Reducer, total: Values, slots: Value, count: Value, batch: int) -> Values:
    """Returns `total` combined with `count` slots of shared memory, from left to right.

    This is the one serial step of a long sum, so each `batch` of slots is loaded while the one before is
    added. The slots from `count` to the end of the last batch must hold the identity.
    """
    batch_bytes, end = batch * reducer.acc_bytes, count * reducer.acc_bytes

    def load_batch(offset: Value) -> Values:
        starts = range(0, batch_bytes, VECTOR_BYTES)
        return joined([load(slots + offset, VECTOR_BYTES, reducer.acc_bytes == 8, start) for start in starts])

    def add_batch(offset: Value, state: Values) -> Values:
        # `(end - 1) & -batch_bytes` is the last batch's offset. The last iteration loads that batch again.
        next_batch = load_batch(minimum(offset + batch_bytes, (end - 1) & -batch_bytes))
        running, this_batch = state[:1], state[1:]
        for value in this_batch:
            running = reducer.combine(running, [value])
        return running + next_batch

    return loop(0, end, batch_bytes, total + load_batch(Int32(0)), add_batch)[:1]


def _across_threads(reducer: Reducer, thread: Thread, own: Values) -> Values:
    """Returns, in the row's first thread, the total of all its threads' accumulators."""
    x, acc_bytes = thread.x, reducer.acc_bytes
    warp_total = reducer.across_lanes([own], minimum(thread.size_x, WARP))[0]

    def across_warps() -> Values:
        warps = thread.size_x >> 5
        slots = shared_memory() + thread.y * warps * acc_bytes
        if_then((x & (WARP - 1)) == 0, lambda: reducer.store(slots + (x >> 5) * acc_bytes, warp_total))
        sync_block()
        return reducer.across_lanes([reducer.load_if(slots + x * acc_bytes, warps - x)], warps)[0]

    return if_else(thread.size_x > WARP, across_warps, lambda: warp_total, warp_total)


def fold(variant: Fold, thread: Thread, args: ReduceArguments, *addresses: Value) -> None:
    reducer = Reducer(variant.recipe)
    buffers, acc_bytes = Buffers(reducer, args, *addresses), reducer.acc_bytes
    row = thread.block * Int64(thread.size_y) + Int64(thread.y)
    count = select(row < args.rows, args.phase_splits.value, Int64(0))
    partials = buffers.partial_address(row, args.first_split)
    per_round, is_leader = thread.size_x * variant.loads, (thread.x == 0) & (row < args.rows)
    thread.let_next_launch_start()
    thread.wait_for_previous_launch()

    def add_round(first: Value, total: Values) -> Values:
        remaining = clamp(count - first, per_round)
        splits = [thread.x + thread.size_x * i for i in range(variant.loads)]
        base = partials + first * acc_bytes
        accs = [reducer.load_if(base + Int64(split * acc_bytes), remaining - split) for split in splits]
        if not reducer.ordered:
            return reducer.combine(total, tree(accs, reducer.combine))
        per_chunk = Int32(args.splits_per_chunk)
        chunk_shift = log2(per_chunk)
        slots = shared_memory() + thread.y * (per_round >> chunk_shift) * acc_bytes
        chunk_totals = reducer.across_lanes(accs, per_chunk)

        def fill_slots() -> None:
            for split, chunk_total in zip(splits, chunk_totals, strict=True):
                reducer.store(slots + (split >> chunk_shift) * acc_bytes, chunk_total)

        sync_block()
        if_then((thread.x & (per_chunk - 1)) == 0, fill_slots)
        sync_block()
        chunks = (remaining + per_chunk - 1) >> chunk_shift
        add_chunks = partial(_add_in_turn, reducer, total, slots, chunks, variant.loads)
        return if_else(is_leader, add_chunks, lambda: total, total)

    total = reducer.identity
    if reducer.ordered:  # After the first phase, the running total is in the partial before ours.
        total = reducer.load_if(partials - acc_bytes, select(is_leader, clamp(args.first_split, 1), Int32(0)))
    total = loop(0, args.phase_splits.value, per_round, total, add_round)
    if not reducer.ordered:
        total = _across_threads(reducer, thread, total)
    ends_the_row = args.first_split + count == args.splits
    if_then(is_leader & ends_the_row, lambda: buffers.store_result(*divide(row, args.inner), total))
    if reducer.ordered:
        stops_short = args.first_split + count < args.splits
        if_then(is_leader & stops_short, lambda: reducer.store(partials + (count - 1) * acc_bytes, total))
