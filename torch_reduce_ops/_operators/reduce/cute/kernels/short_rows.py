"""Many short rows to a block. Block: (lanes of a row, groups); a group has several rows in flight."""

from __future__ import annotations

from cutlass import Int32, Int64

from torch_reduce_ops._backends.cute.dsl.memory import load_if, store_if
from torch_reduce_ops._backends.cute.dsl.ptx import Value, Values, clamped, divide, select
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer
from torch_reduce_ops._backends.cute.dsl.thread import Thread
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..variants import Access, ReduceArguments, ShortRows, TinyRows
from .results import result_address
from .vectors import load_vectors, near_an_end, padded


class _Rows:
    """The rows of this thread's group. Neighbouring groups take neighbouring rows."""

    def __init__(
        self, r: Reducer, t: Thread, a: ReduceArguments, input: Value, out: Value, count: int
    ) -> None:
        self._r, self._length = r, a.length
        outer, tile = divide(t.block, a.per_outer)
        step = Int64(t.size_y)
        inner = tile * step * count + Int64(t.y)
        left = clamped(a.inner.value - inner, step * count)
        self.present = [left > t.size_y * i for i in range(count)]
        self.addresses = [input + outer * a.outer_stride_bytes + inner * a.inner_stride_bytes]
        self._results = [result_address(r, a, out, outer, inner)]
        stride, out_stride = step * a.inner_stride_bytes, step * a.out_inner_stride * r.recipe.result.itemsize
        for _ in range(count - 1):
            self.addresses.append(self.addresses[-1] + stride)
            self._results.append(self._results[-1] + out_stride)

    def or_zero(self, value: Value) -> Values:
        """For each row, `value` if the row exists."""
        return [select(present, value, Int32(0)) for present in self.present]

    def store(self, totals: list[Values], wanted: Values) -> None:
        for address, total, left in zip(self._results, totals, wanted, strict=True):
            store_if(address, self._r.recipe.result.itemsize, [self._r.finish(total, self._length)], left)


def tiny_rows(v: TinyRows, t: Thread, a: ReduceArguments, input: Value, _: Value, out: Value) -> None:
    """A thread to a row of a few aligned units. A vector to a row would leave most of each load unused."""
    r = Reducer(v.recipe)
    rows = _Rows(r, t, a, input, out, v.rows_per_thread)
    lefts = rows.or_zero(Int32(a.length) * r.size)
    starts, per_unit = range(0, v.units * v.unit_bytes, v.unit_bytes), v.unit_bytes // r.size
    t.begin()
    loaded = [
        [load_if(address, v.unit_bytes, r.padding, left, start, start) for start in starts]
        for address, left in zip(rows.addresses, lefts, strict=True)
    ]
    rows.store([r.along(units, per_unit, Int64(0)) for units in loaded], lefts)


def short_rows(v: ShortRows, t: Thread, a: ReduceArguments, input: Value, _: Value, out: Value) -> None:
    """A lane to a vector."""
    r = Reducer(v.recipe)
    rows = _Rows(r, t, a, input, out, v.rows_per_group)
    start = t.x * VECTOR_BYTES
    left = Int32(a.length) * r.size - start
    addresses = [address + Int64(start) for address in rows.addresses]
    t.begin()
    vectors = load_vectors(
        r,
        v.access,
        addresses,
        rows.or_zero(left),
        lambda: near_an_end(input, a.span_bytes, addresses[0], addresses[-1]),
    )
    if v.access is Access.SHIFTED:
        vectors = [padded(r, vector, left) for vector in vectors]
    first = Int64(t.x * r.per_vector)
    totals = r.across_lanes([r.along([vector], r.per_vector, first) for vector in vectors], t.size_x)
    rows.store(totals, rows.or_zero(Int32(1) - t.x))
