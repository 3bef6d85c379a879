"""Combines the partials of each row: the tree within a chunk, then the chunks from left to right.

Block: (a power of two of threads to a row, at least the splits of a chunk; rows). A launch that stops
short of the row's end leaves the running total in its last partial, for the next to start from.
"""

from __future__ import annotations

from cutlass import Int32, Int64

from torch_reduce_ops._backends.cute.dsl.memory import load
from torch_reduce_ops._backends.cute.dsl.ptx import (
    Value,
    Values,
    clamped,
    divide,
    either,
    joined,
    log2,
    loop,
    select,
    smaller,
    when,
)
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer, tree
from torch_reduce_ops._backends.cute.dsl.thread import Thread, shared_memory, sync_block
from torch_reduce_ops._backends.gpu import WARP
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..variants import Fold, ReduceArguments
from .results import partial_address, result_address, store_result


def _in_order(r: Reducer, total: Values, shared: Value, count: Value, batch: int) -> Values:
    """The one serial step of a long sum, so the next batch is fetched meanwhile.

    Slots from `count` to the end of their batch must hold the identity.
    """
    batch_bytes, end = batch * r.acc_bytes, count * r.acc_bytes

    def fetch(offset: Value) -> Values:
        starts = range(0, batch_bytes, VECTOR_BYTES)
        return joined([load(shared + offset, VECTOR_BYTES, r.acc_bytes == 8, start) for start in starts])

    def add_batch(offset: Value, state: Values) -> Values:
        ahead = fetch(smaller(offset + batch_bytes, (end - 1) & -batch_bytes))
        running = state[:1]
        for value in state[1:]:
            running = r.combine(running, [value])
        return running + ahead

    return loop(0, end, batch_bytes, total + fetch(Int32(0)), add_batch)[:1]


def _across_threads(r: Reducer, t: Thread, own: Values) -> Values:
    """Leaves the row's total in thread 0."""
    in_warp = r.across_lanes([own], smaller(t.size_x, WARP))[0]

    def across_warps() -> Values:
        warps = t.size_x >> 5
        shared = shared_memory() + t.y * warps * r.acc_bytes
        when((t.x & (WARP - 1)) == 0, lambda: r.save(shared + (t.x >> 5) * r.acc_bytes, in_warp))
        sync_block()
        return r.across_lanes([r.fetch_if(shared + t.x * r.acc_bytes, warps - t.x)], warps)[0]

    return either(t.size_x > WARP, across_warps, lambda: in_warp, in_warp)


def fold(v: Fold, t: Thread, a: ReduceArguments, _: Value, scratch: Value, out: Value) -> None:
    r = Reducer(v.recipe)
    row = t.block * Int64(t.size_y) + Int64(t.y)
    count = select(row < a.rows, a.covered_splits.value, Int64(0))
    partials = partial_address(r, a, scratch, row, a.first_split)
    per_round, leads = t.size_x * v.loads, (t.x == 0) & (row < a.rows)
    t.let_next_launch_start()
    t.wait_for_previous_launch()

    def add_round(first: Value, total: Values) -> Values:
        left = clamped(count - first, per_round)
        places = [t.x + t.size_x * i for i in range(v.loads)]
        base = partials + first * r.acc_bytes
        accs = [r.fetch_if(base + Int64(place * r.acc_bytes), left - place) for place in places]
        if not r.ordered:
            return r.combine(total, tree(accs, r.combine))
        per_chunk = Int32(a.splits_per_chunk)
        shift = log2(per_chunk)
        shared = shared_memory() + t.y * (per_round >> shift) * r.acc_bytes
        chunks = r.across_lanes(accs, per_chunk)

        def share() -> None:
            for place, chunk in zip(places, chunks, strict=True):
                r.save(shared + (place >> shift) * r.acc_bytes, chunk)

        sync_block()
        when((t.x & (per_chunk - 1)) == 0, share)
        sync_block()
        filled = (left + per_chunk - 1) >> shift
        return either(leads, lambda: _in_order(r, total, shared, filled, v.loads), lambda: total, total)

    so_far = (
        r.fetch_if(partials - r.acc_bytes, select(leads, clamped(a.first_split, 1), Int32(0)))
        if r.ordered
        else r.identity
    )
    total = loop(0, a.covered_splits.value, per_round, so_far, add_round)
    if not r.ordered:
        total = _across_threads(r, t, total)
    ends = a.first_split + count == a.splits
    when(leads & ends, lambda: store_result(r, a, result_address(r, a, out, *divide(row, a.inner)), total))
    if r.ordered:
        stops_short = a.first_split + count < a.splits
        when(leads & stops_short, lambda: r.save(partials + (count - 1) * r.acc_bytes, total))
