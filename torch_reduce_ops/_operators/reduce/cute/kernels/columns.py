"""The kernel for a reduced dim that is not the fastest, so that each result belongs to a column of a matrix.

In this file a "row" is a row of that matrix. A block takes one *split*, which is a range of rows. Its threads
go across the columns along x, and down them along y, whose size is a power of two. A thread takes a vector of
neighbouring columns, and walks down its share of the rows in *batches* of loads. The threads down a column
then combine their totals through shared memory. If a column has several splits, the block writes a *partial*
total for fold.py.

An *ordered* reduction, which is a float sum or product, must be added as a binary tree over neighbouring rows
(docs/order.md). A thread's totals are one flat list, with an accumulator for each of its columns.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cutlass import Int32, Int64

from torch_reduce_ops._backends.cute.dsl.control import grouped, if_else, if_then, joined, loop
from torch_reduce_ops._backends.cute.dsl.memory import load_if, pack_words, store
from torch_reduce_ops._backends.cute.dsl.ptx import Value, Values, clamp, divide, log2, minimum, select
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer
from torch_reduce_ops._backends.cute.dsl.thread import Thread, shared_memory, sync_block
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..variants import STACK_LEVELS, Access, Columns, ReduceArguments, Store
from .buffers import Buffers
from .vectors import load_vectors


def _combine_totals(reducer: Reducer, a: Values, b: Values) -> Values:
    pairs = zip(grouped(a, len(reducer.identity)), grouped(b, len(reducer.identity)), strict=True)
    return joined([reducer.combine(*pair) for pair in pairs])


def _combine_batches(reducer: Reducer, width: int, count: Value, batch: Callable[[Value], Values]) -> Values:
    """Returns the totals over `batch(0)`, `batch(1)`, ..., `batch(count - 1)`, for `width` columns.

    If the reduction is ordered, `count` must be a power of two, and at most 2^STACK_LEVELS.
    """
    if not reducer.ordered:
        identity = reducer.identity * width
        return loop(0, count, 1, identity, lambda i, totals: _combine_totals(reducer, totals, batch(i)))

    # The tree is built as a binary counter counts. The loop's state is the latest subtree's total, followed
    # by a stack whose level k holds the total of 2^k batches that waits for its right-hand neighbour. For
    # example, batch 3 (0b11) is combined with level 0 (batch 2) and then level 1 (batches 0 and 1), and goes
    # to level 2.
    def push(index: Value, state: Values) -> Values:
        stack = grouped(state, width)[1:]

        def carry(level: int, subtree: Values) -> Values:
            if level == STACK_LEVELS:
                return joined([subtree, *stack])
            return if_else(
                (index & (1 << level)) != 0,
                lambda: carry(level + 1, _combine_totals(reducer, stack[level], subtree)),
                lambda: joined([subtree, *stack[:level], subtree, *stack[level + 1 :]]),
                state,
            )

        return carry(0, batch(index))

    return loop(0, count, 1, reducer.identity * (width * (STACK_LEVELS + 1)), push)[:width]


def _combine_down_the_block(reducer: Reducer, thread: Thread, totals: Values) -> Values:
    """Returns, in the threads with y == 0, the tree over y of all threads' totals."""
    pitch = thread.size_x * thread.size_y * reducer.acc_bytes  # From one column's slots to the next one's.
    own_slot = shared_memory() + (thread.y * thread.size_x + thread.x) * reducer.acc_bytes

    def combine_level(level: Value, state: Values) -> Values:
        distance, accs = Int32(1) << level, grouped(state, len(reducer.identity))
        y_in_subtree = thread.y & (distance * 2 - 1)

        def send() -> None:
            for i, acc in enumerate(accs):
                reducer.store(own_slot + pitch * i, acc)

        def receive() -> Values:
            partner_slot = own_slot + distance * thread.size_x * reducer.acc_bytes
            received = joined([reducer.load(partner_slot + pitch * i) for i in range(len(accs))])
            return _combine_totals(reducer, state, received)

        if_then(y_in_subtree == distance, send)
        sync_block()
        return if_else(y_in_subtree == 0, receive, lambda: state, state)

    return loop(0, log2(thread.size_y), 1, totals, combine_level)


def _store_vectors(buffers: Buffers, outer: Value, inner: Value, accs: list[Values]) -> None:
    """Stores the results of neighbouring columns, as few vectors."""
    address, size = buffers.result_address(outer, inner), buffers.reducer.recipe.result.itemsize
    results = [buffers.reducer.finish(acc, buffers.args.length) for acc in accs]
    for i, vector in enumerate(grouped(results, VECTOR_BYTES // size)):
        store(address, len(vector) * size, pack_words(vector, size), i * VECTOR_BYTES)


def columns(variant: Columns, thread: Thread, args: ReduceArguments, *addresses: Value) -> None:
    reducer, batch_rows, row_stride = Reducer(variant.recipe), variant.batch_rows, args.reduce_stride_bytes
    buffers = Buffers(reducer, args, *addresses)
    width = 1 if variant.access is Access.ELEMENTS else reducer.per_vector
    split, block = divide(thread.block, args.blocks_per_split)
    split += args.first_split
    outer, vector = divide(block * Int64(thread.size_x) + Int64(thread.x), args.per_outer)
    inner, start, exists = vector * width, split * args.split_length, outer < args.outer
    split_address = buffers.row_address(outer, inner) + start * row_stride
    length = select(exists, Int32(minimum(args.length - start, args.split_length)), Int32(0))
    own_columns = clamp(args.inner.value - inner, width)

    # In an ordered reduction, each thread takes consecutive rows. Otherwise the threads down a column
    # interleave.
    rows_per_thread = Int32(args.split_length) >> log2(thread.size_y)
    first, step = (thread.y * rows_per_thread, Int32(1)) if reducer.ordered else (thread.y, thread.size_y)
    # In a narrow matrix, all lanes would read the same cache banks. So each lane loads its batch in an order
    # of its own: with a swizzle of 3, that is rows 3, 2, 1, 0, 7, 6, 5, 4. XOR on the indices only swaps the
    # two operands of some additions in the tree, which changes no bit.
    swizzle = (Int32(outer) + thread.y if reducer.ordered else Int32(outer)) & (batch_rows - 1)
    offsets = [(swizzle ^ i if variant.narrow else Int32(i)) * step for i in range(batch_rows)]
    thread.begin_phase(args.first_split)

    def reduce_batch(index: Value) -> Values:
        row = first + index * batch_rows * step
        lowest, remaining_rows = split_address + Int64(row) * row_stride, length - row
        sources = [lowest + Int64(offset) * row_stride for offset in offsets]
        if variant.access is Access.SHIFTED:
            highest = lowest + Int64(step * (batch_rows - 1)) * row_stride
            near_an_end = buffers.near_an_end(lowest, highest) & (remaining_rows > 0)
            size = reducer.element_bytes
            counts = [select(remaining_rows > offset, own_columns * size, Int32(0)) for offset in offsets]
            loads = load_vectors(reducer, variant.access, sources, counts, lambda: near_an_end)
        else:
            loads = [
                load_if(source, width * reducer.element_bytes, reducer.padding, remaining_rows - offset)
                for source, offset in zip(sources, offsets, strict=True)
            ]
        return joined(reducer.down_columns(loads, width, start + Int64(row), step))

    batches = rows_per_thread >> (batch_rows.bit_length() - 1)
    if variant.one_batch:
        own = reduce_batch(Int32(0))
    else:
        own = _combine_batches(reducer, width, batches, reduce_batch)
    accs = grouped(_combine_down_the_block(reducer, thread, own), len(reducer.identity))

    def store_column(i: int) -> None:
        if variant.store is Store.PARTIALS:
            reducer.store(buffers.partial_address(outer * args.inner.value + inner + i, split), accs[i])
        else:
            buffers.store_result(outer, inner + i, accs[i])

    def store_columns() -> None:
        if variant.store is Store.VECTORS:
            _store_vectors(buffers, outer, inner, accs)
        else:
            for i in range(width):
                if_then(own_columns > i, partial(store_column, i))

    if_then(exists & (thread.y == 0), store_columns)
