"""How the reduce kernel's programs cover a problem. Few classes, so that few kernels are compiled."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.gpu import WARP
from torch_reduce_ops._backends.triton import tuning
from torch_reduce_ops._core.geometry import VECTOR_BYTES, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import shortest_split


class Strategy(NamedTuple):
    """The fields from `rows` on are the kernel's compile-time arguments of the same names."""

    name: str
    split_length: int
    warps: int
    rows: int
    width: int
    unroll: int
    looped: bool = False
    along: int = 0
    across: int = 0


def _row_vector(problem: ReduceProblem) -> int:
    """The elements that one load along a row can take."""
    g, size = problem.geometry, problem.element_size
    counts = g.run_length, g.run_stride, g.inner_stride, g.outer_stride
    if problem.aligned(*counts):
        return VECTOR_BYTES // size
    return 8 if (g.length, size) == (8, 1) and problem.aligned(*counts, to=8) else 1


def _long_rows(problem: ReduceProblem, vector: int, unroll: int) -> Strategy:
    g, size = problem.geometry, problem.element_size
    warps, span = 1, tuning.MISALIGNED_THREAD_LOADS * WARP
    if vector > 1:
        # One-byte elements skip the wide variant, to stay within 20 compiled kernels.
        wide = size > 1 and g.length * size >= tuning.WIDE_SPAN_BYTES
        warps, span_bytes = (
            (tuning.WIDE_WARPS, tuning.WIDE_SPAN_BYTES) if wide else (1, tuning.LOOPED_SPAN_BYTES)
        )
        span = span_bytes // size
    name, split = "looped", g.length
    if g.length * size > tuning.WHOLE_ROW_BYTES:
        name, split = "split", CHUNK if problem.recipe.ordered else max(span, tuning.SPLIT_BYTES // size)
    return Strategy(name, split, warps, 1, span // unroll, unroll, True, along=vector)


def _rows(problem: ReduceProblem) -> Strategy:
    g, size, vector = problem.geometry, problem.element_size, _row_vector(problem)
    span, threads = next_power_of_two(g.length), tuning.SHORT_WARPS * WARP
    unroll = 1 if vector > 1 or g.runs > 1 else tuning.MISALIGNED_UNROLL
    if span * size > tuning.LONGEST_PERSISTENT_BYTES or (
        vector == 1 and span > tuning.LONGEST_MISALIGNED_PERSISTENT
    ):
        return _long_rows(problem, vector, unroll)
    name = "tile" if span <= tuning.LONGEST_TILE else "persistent"
    if vector > 1:
        return Strategy(
            name,
            span,
            tuning.SHORT_WARPS,
            max(1, tuning.SHORT_TILE_BYTES // (span * size)),
            span,
            1,
            along=vector,
        )
    loads = tuning.MISALIGNED_THREAD_LOADS
    if span <= tuning.UNROLLED_LENGTH:
        span = unroll = max(span, tuning.MISALIGNED_UNROLL)
        name, loads = "unrolled", tuning.UNROLLED_LENGTH
    rows = max(1, threads * loads // span)
    return Strategy(name, span, tuning.SHORT_WARPS, rows, span // unroll, unroll, along=1)


def _columns(problem: ReduceProblem) -> Strategy:
    g, size = problem.geometry, problem.element_size
    aligned = g.inner_stride == 1 and problem.aligned(g.inner, g.reduce_stride, g.outer_stride)
    vector = VECTOR_BYTES // size if aligned else 1
    span = max(2, next_power_of_two(g.length))
    unroll = min(span, tuning.COLUMN_UNROLL, tuning.COLUMN_THREAD_ELEMENTS // vector)
    warps = tuning.COLUMN_WARPS if aligned and span > unroll else tuning.SHORT_WARPS
    # A thread takes one vector across, or several single elements.
    tile = warps * WARP * (vector if aligned else tuning.MISALIGNED_COLUMNS_PER_THREAD)
    narrowest = min(
        max(vector, tuning.COLUMN_TILE_BYTES // size if aligned else tuning.MISALIGNED_COLUMN_TILE),
        next_power_of_two(g.rows),
    )
    # Long splits keep the partials few. Without an order to keep, a loop makes them.
    shortest = shortest_split(problem)
    fewest = shortest if problem.recipe.ordered else tuning.SHORTEST_COLUMN_SPAN
    width = min(span, max(tile // narrowest * unroll, fewest), CHUNK) // unroll
    rows = max(narrowest, tile // width)
    across = vector if g.inner_stride == 1 else 0
    split = width * unroll
    looped = not problem.recipe.ordered and span > split and (size == 1 or split < shortest)
    if looped:
        split = max(split * (tuning.BYTE_COLUMN_LOOPS if size == 1 else 1), shortest)
    return Strategy("columns", split, warps, rows, width, unroll, looped, across=across)


def choose_strategy(problem: ReduceProblem) -> Strategy:
    return (_rows if problem.geometry.reduce_stride == 1 else _columns)(problem)
