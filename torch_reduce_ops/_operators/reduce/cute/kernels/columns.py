"""Reductions whose reduced dim is not the fastest. A thread takes neighbouring columns, a vector wide,
and walks down them in batches.

Block: (threads across the columns, a power of two of threads down them).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cutlass import Int32, Int64

from torch_reduce_ops._backends.cute.dsl.memory import load_if, store, words_of
from torch_reduce_ops._backends.cute.dsl.ptx import (
    Value,
    Values,
    clamped,
    divide,
    either,
    grouped,
    joined,
    log2,
    loop,
    select,
    smaller,
    when,
)
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer
from torch_reduce_ops._backends.cute.dsl.thread import Thread, shared_memory, sync_block
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..variants import STACK_LEVELS, Access, Columns, ReduceArguments, Store
from .results import partial_address, result_address, store_result
from .vectors import load_vectors, near_an_end


def _combine_each(r: Reducer, a: Values, b: Values) -> Values:
    pairs = zip(grouped(a, len(r.identity)), grouped(b, len(r.identity)), strict=True)
    return joined([r.combine(*pair) for pair in pairs])


def _combine_batches(r: Reducer, width: int, batches: Value, batch: Callable[[Value], Values]) -> Values:
    if not r.ordered:
        return loop(0, batches, 1, r.identity * width, lambda i, totals: _combine_each(r, totals, batch(i)))

    # A binary counter: each level of the stack holds a finished subtree of 2^level batches.
    def push(index: Value, state: Values) -> Values:
        def carry(level: int, subtree: Values) -> Values:
            def settle() -> Values:
                return subtree + state[width : (level + 1) * width] + subtree + state[(level + 2) * width :]

            if level == STACK_LEVELS:
                return subtree + state[width:]
            waiting = state[(level + 1) * width : (level + 2) * width]
            occupied = (index & (1 << level)) != 0
            return either(
                occupied, lambda: carry(level + 1, _combine_each(r, waiting, subtree)), settle, state
            )

        return carry(0, batch(index))

    return loop(0, batches, 1, r.identity * (width * (STACK_LEVELS + 1)), push)[:width]


def _combine_over_y(r: Reducer, t: Thread, totals: Values) -> Values:
    """Leaves the tree over y in the threads with y == 0."""
    pitch = t.size_x * t.size_y * r.acc_bytes
    mine = shared_memory() + (t.y * t.size_x + t.x) * r.acc_bytes

    def level(index: Value, state: Values) -> Values:
        step, accs = Int32(1) << index, grouped(state, len(r.identity))
        place = t.y & (step * 2 - 1)

        def give() -> None:
            for i, acc in enumerate(accs):
                r.save(mine + pitch * i, acc)

        def take() -> Values:
            theirs = mine + step * t.size_x * r.acc_bytes
            return _combine_each(r, state, joined([r.fetch(theirs + pitch * i) for i in range(len(accs))]))

        when(place == step, give)
        sync_block()
        return either(place == 0, take, lambda: state, state)

    return loop(0, log2(t.size_y), 1, totals, level)


def _store_vectors(r: Reducer, a: ReduceArguments, address: Value, totals: list[Values]) -> None:
    size = r.recipe.result.itemsize
    results = [r.finish(total, a.length) for total in totals]
    for i, unit in enumerate(grouped(results, VECTOR_BYTES // size)):
        store(address, len(unit) * size, words_of(unit, size), i * VECTOR_BYTES)


def columns(v: Columns, t: Thread, a: ReduceArguments, input: Value, scratch: Value, out: Value) -> None:
    r = Reducer(v.recipe)
    width = 1 if v.access is Access.ELEMENTS else r.per_vector
    split, block = divide(t.block, a.blocks_per_split)
    split += a.first_split
    outer, vector = divide(block * Int64(t.size_x) + Int64(t.x), a.per_outer)
    inner, start, exists = vector * width, split * a.split_length, outer < a.outer
    top = input + outer * a.outer_stride_bytes + inner * a.inner_stride_bytes + start * a.reduce_stride_bytes
    length = select(exists, Int32(smaller(a.length - start, a.split_length)), Int32(0))
    present = clamped(a.inner.value - inner, width)

    # Order needs a thread's rows to be neighbours. Without it, neighbouring threads' rows are.
    rows_per_thread = Int32(a.split_length) >> log2(t.size_y)
    first, step = (t.y * rows_per_thread, Int32(1)) if r.ordered else (t.y, t.size_y)
    # In narrow columns, lanes would all read the same cache banks. So each takes its batch in its
    # own order: XOR on the leaves of a tree only swaps operands, which changes no bit.
    twist = (Int32(outer) + t.y if r.ordered else Int32(outer)) & (v.batch_rows - 1)
    offsets = [(twist ^ i if v.narrow else Int32(i)) * step for i in range(v.batch_rows)]
    t.begin_phase(a.first_split)

    def batch(index: Value) -> Values:
        row = first + index * v.batch_rows * step
        lowest, left = top + Int64(row) * a.reduce_stride_bytes, length - row
        addresses = [lowest + Int64(offset) * a.reduce_stride_bytes for offset in offsets]
        if v.access is Access.SHIFTED:
            highest = lowest + Int64(step * (v.batch_rows - 1)) * a.reduce_stride_bytes
            near_end = near_an_end(input, a.span_bytes, lowest, highest) & (left > 0)
            lefts = [select(left > offset, present * r.size, Int32(0)) for offset in offsets]
            vectors = load_vectors(r, v.access, addresses, lefts, lambda: near_end)
        else:
            wanted = zip(addresses, offsets, strict=True)
            vectors = [
                load_if(address, width * r.size, r.padding, left - offset) for address, offset in wanted
            ]
        return joined(r.down(vectors, width, start + Int64(row), step))

    batches = rows_per_thread >> (v.batch_rows.bit_length() - 1)
    own = batch(Int32(0)) if v.one_batch else _combine_batches(r, width, batches, batch)
    totals = grouped(_combine_over_y(r, t, own), len(r.identity))

    def store_column(i: int) -> None:
        if v.store is Store.PARTIALS:
            r.save(partial_address(r, a, scratch, outer * a.inner.value + inner + i, split), totals[i])
        else:
            store_result(r, a, result_address(r, a, out, outer, inner + i), totals[i])

    def conclude() -> None:
        if v.store is Store.VECTORS:
            _store_vectors(r, a, result_address(r, a, out, outer, inner), totals)
            return
        for i in range(width):
            when(present > i, partial(store_column, i))

    when(exists & (t.y == 0), conclude)
