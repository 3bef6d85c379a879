"""Where a row's elements, partials and result lie in global memory.

A *row* is the elements that are reduced to one result. A long row is cut into *splits*, and a *partial* is
the total of one split.
"""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Boolean

from torch_reduce_ops._backends.cute.dsl.memory import store
from torch_reduce_ops._backends.cute.dsl.ptx import Value, Values
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..variants import ReduceArguments


class Buffers(NamedTuple):
    """A kernel's three addresses. Row (outer, inner) has the number `outer * args.inner.value + inner`."""

    reducer: Reducer
    args: ReduceArguments
    input: Value
    partials: Value  # A contiguous [row][split] of accumulators.
    out: Value

    def row_address(self, outer: Value, inner: Value) -> Value:
        return self.input + outer * self.args.outer_stride_bytes + inner * self.args.inner_stride_bytes

    def near_an_end(self, lowest: Value, highest: Value) -> Boolean:
        """Returns whether loading the 16-byte vectors from `lowest` to `highest` could touch memory outside.

        A misaligned vector is read as the two aligned vectors around it, which may extend past the input's
        ends.
        """
        input, span_bytes = self.input, self.args.span_bytes
        return (lowest < input + VECTOR_BYTES) | (highest > input + span_bytes - 2 * VECTOR_BYTES)

    def partial_address(self, row: Value, split: Value) -> Value:
        return self.partials + (row * self.args.splits + split) * self.reducer.acc_bytes

    def result_address(self, outer: Value, inner: Value) -> Value:
        offset = outer * self.args.out_outer_stride + inner * self.args.out_inner_stride
        return self.out + offset * self.reducer.recipe.result.itemsize

    def store_result(self, outer: Value, inner: Value, total: Values) -> None:
        address = self.result_address(outer, inner)
        store(address, self.reducer.recipe.result.itemsize, [self.reducer.finish(total, self.args.length)])
