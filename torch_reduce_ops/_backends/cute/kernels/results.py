"""Where a row's result and its partials go."""

from __future__ import annotations

from ..launch import ReduceArguments
from .memory import store
from .ptx import Value, Values
from .reducer import Reducer


def result_address(r: Reducer, a: ReduceArguments, out: Value, outer: Value, inner: Value) -> Value:
    return out + (outer * a.out_outer_stride + inner * a.out_inner_stride) * r.recipe.result.itemsize


def store_result(r: Reducer, a: ReduceArguments, address: Value, total: Values) -> None:
    store(address, r.recipe.result.itemsize, [r.finish(total, a.length)])


def partial_address(r: Reducer, a: ReduceArguments, scratch: Value, row: Value, piece: Value) -> Value:
    return scratch + (row * a.pieces + piece) * r.acc_bytes
