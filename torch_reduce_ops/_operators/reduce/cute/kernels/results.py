"""Where a row's result and its partials go."""

from __future__ import annotations

from torch_reduce_ops._backends.cute.dsl.memory import store
from torch_reduce_ops._backends.cute.dsl.ptx import Value, Values
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer

from ..variants import ReduceArguments


def result_address(r: Reducer, a: ReduceArguments, out: Value, outer: Value, inner: Value) -> Value:
    return out + (outer * a.out_outer_stride + inner * a.out_inner_stride) * r.recipe.result.itemsize


def store_result(r: Reducer, a: ReduceArguments, address: Value, total: Values) -> None:
    store(address, r.recipe.result.itemsize, [r.finish(total, a.length)])


def partial_address(r: Reducer, a: ReduceArguments, scratch: Value, row: Value, split: Value) -> Value:
    return scratch + (row * a.splits + split) * r.acc_bytes
