"""How the reduce kernel's programs cover a problem. Few classes, so that few kernels are compiled."""

from __future__ import annotations

from typing import NamedTuple

from ..._geometry import next_power_of_two
from ..._problem import CHUNK, PACK_BYTES, ReduceProblem
from ..gpu import WARP, shortest_piece
from . import tuning

_LONGEST_PERSISTENT_BYTES = 2048
_SHORTEST_SPAN = 256


class Strategy(NamedTuple):
    """The fields from `rows` on are the kernel's compile-time arguments of the same names."""

    name: str
    piece_length: int
    warps: int
    rows: int
    width: int
    unroll: int
    looped: bool = False
    along: int = 0
    across: int = 0


def _row_pack(problem: ReduceProblem) -> int:
    """The elements that one load along a row can take."""
    g, size = problem.geometry, problem.element_size
    counts = g.run_length, g.run_stride, g.inner_stride, g.outer_stride
    if problem.aligned(*counts):
        return PACK_BYTES // size
    return 8 if (g.length, size) == (8, 1) and problem.aligned(*counts, to=8) else 1


def _long_rows(problem: ReduceProblem, pack: int, unroll: int) -> Strategy:
    g, size = problem.geometry, problem.element_size
    warps, span = 1, tuning.MISALIGNED_THREAD_LOADS * WARP
    if pack > 1:
        # Bytes spend the last of their 20 kernels on rows of 8.
        wide = size > 1 and g.length * size >= tuning.WIDE_SPAN_BYTES
        warps, span_bytes = (
            (tuning.WIDE_WARPS, tuning.WIDE_SPAN_BYTES) if wide else (1, tuning.LOOPED_SPAN_BYTES)
        )
        span = span_bytes // size
    name, piece = "looped", g.length
    if g.length * size > tuning.WHOLE_ROW_BYTES:
        name, piece = "split", CHUNK if problem.recipe.ordered else max(span, tuning.PIECE_BYTES // size)
    return Strategy(name, piece, warps, 1, span // unroll, unroll, True, along=pack)


def _rows(problem: ReduceProblem) -> Strategy:
    g, size, pack = problem.geometry, problem.element_size, _row_pack(problem)
    span, threads = next_power_of_two(g.length), tuning.SHORT_WARPS * WARP
    unroll = 1 if pack > 1 or g.runs > 1 else tuning.MISALIGNED_UNROLL
    if span * size > _LONGEST_PERSISTENT_BYTES or (pack == 1 and span > 512):
        return _long_rows(problem, pack, unroll)
    name = "tile" if span <= 128 else "persistent"
    if pack > 1:
        return Strategy(
            name,
            span,
            tuning.SHORT_WARPS,
            max(1, tuning.SHORT_TILE_BYTES // (span * size)),
            span,
            1,
            along=pack,
        )
    loads = tuning.MISALIGNED_THREAD_LOADS
    if span <= tuning.UNROLLED_LENGTH:
        span = unroll = max(span, 4)
        name, loads = "unrolled", tuning.UNROLLED_LENGTH
    rows = max(1, threads * loads // span)
    return Strategy(name, span, tuning.SHORT_WARPS, rows, span // unroll, unroll, along=1)


def _columns(problem: ReduceProblem) -> Strategy:
    g, size = problem.geometry, problem.element_size
    aligned = g.inner_stride == 1 and problem.aligned(g.inner, g.reduce_stride, g.outer_stride)
    pack = PACK_BYTES // size if aligned else 1
    span = max(2, next_power_of_two(g.length))
    unroll = min(span, tuning.COLUMN_UNROLL if pack < 16 else 8)
    warps = tuning.COLUMN_WARPS if aligned and span > unroll else 4
    # A thread takes one pack across, or several single elements.
    tile = warps * WARP * (pack if aligned else 4)
    narrowest = min(max(pack, tuning.COLUMN_TILE_BYTES // size if aligned else 64), next_power_of_two(g.rows))
    # Long pieces keep the partials few. Without an order to keep, a loop makes them.
    shortest = shortest_piece(problem)
    fewest = shortest if problem.recipe.ordered else _SHORTEST_SPAN
    width = min(span, max(tile // narrowest * unroll, fewest), CHUNK) // unroll
    rows = max(narrowest, tile // width)
    across = pack if g.inner_stride == 1 else 0
    piece = width * unroll
    looped = not problem.recipe.ordered and span > piece and (size == 1 or piece < shortest)
    if looped:
        piece = max(piece * (4 if size == 1 else 1), shortest)
    return Strategy("columns", piece, warps, rows, width, unroll, looped, across=across)


def choose_strategy(problem: ReduceProblem) -> Strategy:
    return (_rows if problem.geometry.reduce_stride == 1 else _columns)(problem)
