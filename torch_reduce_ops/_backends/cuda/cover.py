"""How a launch covers a reduction. The kernels' headers say what each needs."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from ..._problem import CHUNK, ReduceProblem
from ..gpu import Card
from . import tuning
from .launch import WARP

MOST_SUBTREES = 256
"""Of one row, that a block finishes in shared memory."""


class ReduceKernel(IntEnum):
    TINY_ROWS = 0
    SHORT_ROWS = 1
    LONG_ROWS = 2
    SHIFTED_ROWS = 3
    ROWS_IN_RUNS = 4
    COLUMNS = 5
    SHORT_COLUMNS = 6
    COLUMNS_SHIFTED = 7
    SHORT_COLUMNS_SHIFTED = 8
    COLUMNS_SCALAR = 9
    SHORT_COLUMNS_SCALAR = 10
    NARROW_COLUMNS = 11
    SHORT_NARROW_COLUMNS = 12
    FOLD = 13
    FOLD_ALONGSIDE = 14
    FOLD_REST = 15


class Tile(NamedTuple):
    rows: int = 1
    across: int = 1
    down: int = 1
    depth: int = 1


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


def accumulator_bytes(problem: ReduceProblem) -> int:
    return 16 if problem.recipe.indexed else problem.recipe.accumulator.itemsize


def shortest_piece(problem: ReduceProblem) -> int:
    """The fold takes a chunk's pieces in one warp, and the partials must stay under 2% of the input."""
    return max(CHUNK // WARP, 128 * accumulator_bytes(problem) // problem.element_size)


def enough_blocks(card: Card) -> int:
    return card.multiprocessors * tuning.BLOCKS_PER_MULTIPROCESSOR
