"""The two kernels that reduce short contiguous rows, of which a block takes many.

A *group* is the lanes that share a row. A block has a group's lanes along x, and its groups along y. A group
takes several rows, so that their loads are in flight together, and neighbouring groups take neighbouring
rows. With 64 groups, for example, group 1 takes the block's rows 1, 65, 129 and so on.

Rows are indexed by two kept dims, (outer, inner). All rows of a block have the same outer index.
"""

from __future__ import annotations

from cutlass import Int32, Int64

from torch_reduce_ops._backends.cute.dsl.memory import load_if, store_if
from torch_reduce_ops._backends.cute.dsl.ptx import Value, Values, clamp, divide, select
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer
from torch_reduce_ops._backends.cute.dsl.thread import Thread
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..variants import Access, ReduceArguments, ShortRows, TinyRows
from .buffers import Buffers
from .vectors import load_vectors, padded


class _GroupRows:
    """The `count` rows of this thread's group. In the last block, some of them may not exist."""

    def __init__(self, buffers: Buffers, thread: Thread, count: int) -> None:
        args, self._buffers = buffers.args, buffers
        outer, block = divide(thread.block, args.per_outer)
        groups = Int64(thread.size_y)
        inner = block * groups * count + Int64(thread.y)
        remaining = clamp(args.inner.value - inner, groups * count)
        self._exists = [remaining > thread.size_y * i for i in range(count)]
        self.addresses = [buffers.row_address(outer, inner)]
        self._result_addresses = [buffers.result_address(outer, inner)]
        step = groups * args.inner_stride_bytes
        result_step = groups * args.out_inner_stride * buffers.reducer.recipe.result.itemsize
        for _ in range(count - 1):
            self.addresses.append(self.addresses[-1] + step)
            self._result_addresses.append(self._result_addresses[-1] + result_step)

    def if_exists(self, count: Value) -> Values:
        """Returns, for each row, `count` if the row exists and otherwise zero."""
        return [select(exists, count, Int32(0)) for exists in self._exists]

    def store_results(self, totals: list[Values], counts: Values) -> None:
        """Stores the result of each row whose count is positive."""
        reducer, length = self._buffers.reducer, self._buffers.args.length
        for address, total, count in zip(self._result_addresses, totals, counts, strict=True):
            store_if(address, reducer.recipe.result.itemsize, [reducer.finish(total, length)], count)


def tiny_rows(variant: TinyRows, thread: Thread, args: ReduceArguments, *addresses: Value) -> None:
    """Reduces each row in one thread, by narrow loads, since a whole vector would be mostly unused."""
    reducer, load_bytes = Reducer(variant.recipe), variant.load_bytes
    rows = _GroupRows(Buffers(reducer, args, *addresses), thread, variant.rows_per_thread)
    row_bytes = rows.if_exists(Int32(args.length) * reducer.element_bytes)
    starts = range(0, variant.loads_per_row * load_bytes, load_bytes)
    thread.begin()
    loaded = [
        # `start` is both the load's offset, and the number of bytes that the row must exceed.
        [load_if(address, load_bytes, reducer.padding, count, start, start) for start in starts]
        for address, count in zip(rows.addresses, row_bytes, strict=True)
    ]
    per_load = load_bytes // reducer.element_bytes
    rows.store_results([reducer.along_row(loads, per_load, Int64(0)) for loads in loaded], row_bytes)


def short_rows(variant: ShortRows, thread: Thread, args: ReduceArguments, *addresses: Value) -> None:
    """Each lane of a group takes one vector of a row. The lanes combine by shuffles, and lane 0 writes."""
    reducer = Reducer(variant.recipe)
    buffers = Buffers(reducer, args, *addresses)
    rows = _GroupRows(buffers, thread, variant.rows_per_group)
    start = thread.x * VECTOR_BYTES
    remaining = Int32(args.length) * reducer.element_bytes - start
    sources = [address + Int64(start) for address in rows.addresses]
    thread.begin()
    counts = rows.if_exists(remaining)
    vectors = load_vectors(
        reducer, variant.access, sources, counts, lambda: buffers.near_an_end(sources[0], sources[-1])
    )
    if variant.access is Access.SHIFTED:
        vectors = [padded(reducer, vector, remaining) for vector in vectors]
    first = Int64(thread.x * reducer.per_vector)
    accs = [reducer.along_row([vector], reducer.per_vector, first) for vector in vectors]
    # `1 - thread.x` is positive only in lane 0.
    rows.store_results(reducer.across_lanes(accs, thread.size_x), rows.if_exists(Int32(1) - thread.x))
