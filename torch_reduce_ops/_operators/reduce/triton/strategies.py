"""Chooses the tile with which the programs (thread blocks) of `reduce_kernel` read a reduction's input.

A *row* is the elements that are reduced to one result. A *split* is the part of a row that one program takes,
and its total is a *partial*. A *span* is the part of a split that the program loads at once. An *ordered*
reduction, which is a float sum or product, is added as one binary tree per CHUNK elements, so its splits may
not cross chunks.

Each distinct strategy needs its own compiled kernel, so layouts are sorted into few classes.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.gpu import WARP
from torch_reduce_ops._core.geometry import VECTOR_BYTES, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import shortest_split
from . import tuning


class Strategy(NamedTuple):
    """A program takes one split of `rows` rows, and reads a span of `width * unroll` of each at a time."""

    name: str
    split_length: int
    warps: int
    rows: int
    width: int  # The tile's extent along a row.
    unroll: int  # How many neighbouring elements each position of the tile loads and combines by itself.
    looped: bool = False  # Whether a split may be longer than a span.
    along: int = 0  # The elements per load if memory is contiguous along the rows, and otherwise 0.
    across: int = 0  # Likewise, if memory is contiguous from each row to the next.


def _elements_per_load(problem: ReduceProblem) -> int:
    """Returns how many elements one load along a contiguous row can take."""
    geometry, element_size = problem.geometry, problem.element_size
    steps = geometry.run_length, geometry.run_stride, geometry.inner_stride, geometry.outer_stride
    if problem.aligned(*steps):
        return VECTOR_BYTES // element_size
    return 8 if geometry.length == 8 and element_size == 1 and problem.aligned(*steps, to=8) else 1


def _long_rows(problem: ReduceProblem, vector: int, unroll: int) -> Strategy:
    """Returns a strategy in which a program loops over one row, or over one split of it."""
    length, element_size = problem.geometry.length, problem.element_size
    if vector == 1:
        warps, span = 1, tuning.MISALIGNED_THREAD_LOADS * WARP
    elif element_size > 1 and length * element_size >= tuning.WIDE_SPAN_BYTES:
        # One-byte elements go without this variant, to stay within 20 compiled kernels.
        warps, span = tuning.WIDE_WARPS, tuning.WIDE_SPAN_BYTES // element_size
    else:
        warps, span = 1, tuning.LOOPED_SPAN_BYTES // element_size
    name, split = "looped", length
    if length * element_size > tuning.LONGEST_UNSPLIT_BYTES:
        name = "split"
        split = CHUNK if problem.recipe.ordered else max(span, tuning.UNORDERED_SPLIT_BYTES // element_size)
    return Strategy(name, split, warps, 1, span // unroll, unroll, looped=True, along=vector)


def _rows(problem: ReduceProblem) -> Strategy:
    """Returns a strategy for rows that are contiguous in memory."""
    span, vector = next_power_of_two(problem.geometry.length), _elements_per_load(problem)
    span_bytes, misaligned = span * problem.element_size, vector == 1
    unroll = tuning.MISALIGNED_UNROLL if misaligned and problem.geometry.runs == 1 else 1
    too_many_registers = misaligned and span > tuning.LONGEST_MISALIGNED_PERSISTENT_ELEMENTS
    if span_bytes > tuning.LONGEST_PERSISTENT_BYTES or too_many_registers:
        return _long_rows(problem, vector, unroll)

    # Here one span holds a whole row, so there is no loop. The name only labels the strategy in reports.
    name = "tile" if span <= tuning.LONGEST_TILE_ELEMENTS else "persistent"
    threads = tuning.SHORT_WARPS * WARP
    if not misaligned:
        rows = tuning.SHORT_TILE_BYTES // span_bytes
    elif span <= tuning.LONGEST_UNROLLED_ELEMENTS:
        span = unroll = max(span, tuning.MISALIGNED_UNROLL)
        name, rows = "unrolled", threads * tuning.LONGEST_UNROLLED_ELEMENTS // span
    else:
        rows = threads * tuning.MISALIGNED_THREAD_LOADS // span
    return Strategy(name, span, tuning.SHORT_WARPS, max(1, rows), span // unroll, unroll, along=vector)


def _columns(problem: ReduceProblem) -> Strategy:
    """Returns a strategy for rows that are strided, and so lie in memory as the columns of a matrix do."""
    geometry, element_size = problem.geometry, problem.element_size
    packed = geometry.inner_stride == 1
    aligned = packed and problem.aligned(geometry.inner, geometry.reduce_stride, geometry.outer_stride)
    # A thread takes one vector of neighbouring columns, or else several single ones.
    if aligned:
        vector = columns_per_thread = VECTOR_BYTES // element_size
        fewest_columns = max(vector, tuning.COLUMN_TILE_BYTES // element_size)
    else:
        vector, columns_per_thread = 1, tuning.MISALIGNED_COLUMNS_PER_THREAD
        fewest_columns = tuning.MISALIGNED_COLUMN_TILE_ELEMENTS
    fewest_columns = min(fewest_columns, next_power_of_two(geometry.rows))
    padded_length = max(2, next_power_of_two(geometry.length))
    unroll = min(padded_length, tuning.COLUMN_UNROLL, tuning.COLUMN_THREAD_ELEMENTS // vector)
    warps = tuning.COLUMN_WARPS if aligned and padded_length > unroll else tuning.SHORT_WARPS
    tile = warps * WARP * columns_per_thread

    # Long splits keep the partials few. An ordered split is one span, and any other may loop over several.
    shortest = shortest_split(problem)
    shortest_span = shortest if problem.recipe.ordered else tuning.SHORTEST_COLUMN_SPAN_ELEMENTS
    width = min(padded_length, max(tile // fewest_columns * unroll, shortest_span), CHUNK) // unroll
    split = width * unroll
    looped = not problem.recipe.ordered and padded_length > split and (element_size == 1 or split < shortest)
    if looped:
        split = max(split * tuning.BYTE_COLUMN_LOOPS if element_size == 1 else split, shortest)
    columns = max(fewest_columns, tile // width)
    return Strategy("columns", split, warps, columns, width, unroll, looped, across=vector if packed else 0)


def choose_strategy(problem: ReduceProblem) -> Strategy:
    return _rows(problem) if problem.geometry.reduce_stride == 1 else _columns(problem)
