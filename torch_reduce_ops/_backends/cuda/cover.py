"""How a launch covers a reduction. The kernels' headers say what each needs."""

from __future__ import annotations

from enum import IntEnum, auto
from typing import NamedTuple

from ..._geometry import ceil_div, next_power_of_two, round_up
from ..._problem import PACK_BYTES, ReduceProblem
from ..gpu import Card
from . import tuning

SEGMENT_BYTES = 32
SHORT_COLUMN = 4

_MOST_SUBTREES = 256
"""Of one row, that a block finishes in shared memory."""


class ReduceKernel(IntEnum):
    """In the order of csrc/cuda/launch.h."""

    TINY_ROWS = 0
    SHORT_ROWS = auto()
    LONG_ROWS = auto()
    CLUSTER_ROWS = auto()
    SHIFTED_ROWS = auto()
    ROWS_IN_RUNS = auto()
    STAGED_RUNS = auto()
    COLUMNS = auto()
    SHORT_COLUMNS = auto()
    COLUMNS_SHIFTED = auto()
    SHORT_COLUMNS_SHIFTED = auto()
    COLUMNS_SCALAR = auto()
    SHORT_COLUMNS_SCALAR = auto()
    NARROW_COLUMNS = auto()
    SHORT_NARROW_COLUMNS = auto()
    STAGED_COLUMNS = auto()
    FOLD = auto()
    FOLD_ALONGSIDE = auto()
    FOLD_REST = auto()


class Tile(NamedTuple):
    rows: int = 1
    across: int = 1
    down: int = 1
    depth: int = 1


class Slab(NamedTuple):
    bytes: int = 0
    pitch: int = 0
    lanes: int = 1
    outers: int = 1
    holds_results: bool = False


class Cover(NamedTuple):
    """An item is one piece of one of the `groups` of rows."""

    kernel: ReduceKernel
    block: tuple[int, ...]
    shared_bytes: int
    piece_length: int
    groups: int
    tile: Tile = Tile()
    items_per_block: int = 1
    rows_first: bool = True
    period: int = 1
    padding: int = 0  # Elements that a row gains because its runs are padded.
    tail_bytes: int = 0
    slab: Slab = Slab()
    blocks_per_item: int = 1  # As a cluster.


def in_segments(piece_bytes: int) -> tuple[int, int]:
    """The lanes that combine their segments first, and a piece's segments in whole groups of those."""
    segments = ceil_div(piece_bytes, SEGMENT_BYTES)
    lanes = next_power_of_two(ceil_div(segments, _MOST_SUBTREES))
    return lanes, round_up(segments, lanes)


def stretches(count: int, stretch_bytes: int, stride_bytes: int, threads: int) -> Slab:
    """At a pitch that keeps their packs apart, and each byte's place within a pack."""
    reach = stretch_bytes + PACK_BYTES - 1
    pitch = reach + (stride_bytes - reach) % PACK_BYTES
    if pitch % (2 * PACK_BYTES) == 0:
        pitch += PACK_BYTES  # Spreads them over the banks.
    packs = ceil_div(reach, PACK_BYTES)

    def steps(lanes: int) -> int:
        return ceil_div(packs, lanes) * (ceil_div(count, threads // lanes) + 1)

    fewest = ceil_div(packs, threads)
    lanes = min((ceil_div(packs, passes) for passes in range(fewest, fewest + 4)), key=steps)
    return Slab(round_up(count * pitch, PACK_BYTES) + PACK_BYTES, pitch, lanes)


def writes_densely(problem: ReduceProblem) -> bool:
    """Whether row r's result goes to out[r], in the dtype that its kernel was compiled for."""
    g, recipe = problem.geometry, problem.recipe
    dense = g.out_inner_stride == 1 and (g.outer == 1 or g.out_outer_stride == g.inner)
    return dense and not (recipe.ordered and recipe.result != recipe.element)


def enough_blocks(card: Card) -> int:
    return card.multiprocessors * tuning.BLOCKS_PER_MULTIPROCESSOR
