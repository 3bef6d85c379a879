"""How the GPU backends share a long row among several blocks.

A *row* is the elements that are reduced to one result. It is cut into *splits*, and a first kernel reduces
each split to a *partial* total. A second kernel, the *fold*, combines the row's partials.

An *ordered* reduction, which is a float sum or product, must add each *chunk* of 8192 elements as a binary
tree, and then the chunks from left to right (docs/order.md). So its splits have a length that is a power of
two, at most a chunk. With splits of 2048 elements, the fold of six partials is:

    (0.0 + ((p0 + p1) + (p2 + p3))) + (p4 + p5)
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from torch_reduce_ops._backends.gpu import WARP, accumulator_bytes, has_pdl
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from .problem import ReduceProblem

_INPUT_BYTES_PER_PARTIAL_BYTE = 128
"""The least ratio of a split's size to its partial's.

Scratch memory is promised to stay under 2% of the input. The worst case is a row that is just longer than one
split, whose two partials then take 2/128 of its size.
"""

# Phases (see `plan_splits`) pay only if the fold is a large part of the time. That needs at least this many
# chunks per row, and so few rows that one element of each adds up to at most this many bytes.
_FEWEST_CHUNKS_IN_PHASES = 2048
_MOST_BYTES_ACROSS_ROWS_IN_PHASES = 32

_PHASE_STARTS = (0, 1 / 8, 3 / 8, 3 / 4)
"""Where each phase starts, as a fraction of the row. The first phase is short, so that folding starts early.
"""


def shortest_split(problem: ReduceProblem) -> int:
    """Returns the fewest elements that a split may have.

    Its partial must be small beside it, and a chunk may have at most 32 splits, so that one warp can add
    them.
    """
    split_bytes = _INPUT_BYTES_PER_PARTIAL_BYTE * accumulator_bytes(problem.recipe)
    return max(CHUNK // WARP, split_bytes // problem.element_size)


def splits_per_chunk(problem: ReduceProblem, split_length: int) -> int:
    """Returns the number of leaves of each tree in the fold, which is a power of two."""
    splits = ceil_div(problem.geometry.length, split_length)
    if splits == 1 or not problem.recipe.ordered:
        return 1
    return min(CHUNK // split_length, next_power_of_two(splits))


class Splits(NamedTuple):
    """How `triton` and `cute` work through a row. Each phase launches a reading kernel, then a fold."""

    name: str  # What `explain` shows.
    length: int  # The elements in a split. `count` is the number of splits in a row.
    count: int  # type: ignore[assignment]
    phases: list[range]  # The splits that each phase covers.
    has_reads: bool  # False if the input already holds the partials.
    has_folds: bool  # False if a row has only one split.


def plan_splits(problem: ReduceProblem, reader_name: str, split_length: int, architecture: int) -> Splits:
    """Returns the splits and phases for a reading kernel that takes splits of this length.

    Combining the chunks from left to right is serial, and can take as long as reading them. So where launches
    can overlap, a very long row is read in four phases, and each is folded while the next is read.
    """
    if problem.folds_only:
        split_length = CHUNK
    count = ceil_div(problem.geometry.length, split_length)
    per_chunk = splits_per_chunk(problem, split_length)
    chunks, starts = count // per_chunk, [0]
    has_few_rows = problem.geometry.rows * problem.element_size <= _MOST_BYTES_ACROSS_ROWS_IN_PHASES
    has_a_long_fold = problem.recipe.ordered and has_few_rows and chunks >= _FEWEST_CHUNKS_IN_PHASES
    if has_a_long_fold and has_pdl(architecture):
        starts = [int(chunks * fraction) * per_chunk for fraction in _PHASE_STARTS]
    phases = [range(start, stop) for start, stop in pairwise([*starts, count])]
    if problem.folds_only:
        return Splits("fold", split_length, count, phases, has_reads=False, has_folds=True)
    name = f"{reader_name} + fold" if count > 1 else reader_name
    return Splits(name, split_length, count, phases, has_reads=True, has_folds=count > 1)
