"""How the GPU backends cut long rows into splits.

A first kernel reduces each split of a row to a partial. A second one, the fold, combines the row's partials.
For an ordered recipe a split is a subtree of the fixed order, so the fold first makes the tree over the
splits of each chunk, and then combines the chunks from left to right.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from torch_reduce_ops._backends.gpu import WARP, accumulator_bytes, has_pdl
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from .problem import ReduceProblem

_INPUT_BYTES_PER_PARTIAL_BYTE = 128
"""A row that is just longer than a split has two partials, and scratch is promised to stay under 2%."""

# With fewer chunks or more rows than this, the fold is too small a part of the time to need phases.
_FEWEST_CHUNKS_IN_PHASES = 2048
_WIDEST_IN_PHASES_BYTES = 32

_PHASE_STARTS = (0, 1 / 8, 3 / 8, 3 / 4)
"""As fractions of the row. The first phase is short, so that folding starts early."""


def shortest_split(problem: ReduceProblem) -> int:
    """Returns the fewest elements of a split: its partial must be small, and a chunk's must fit one warp."""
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
    length: int
    count: int  # type: ignore[assignment]
    phases: list[range]  # The splits that each phase covers.
    has_reads: bool
    has_folds: bool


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
    has_few_rows = problem.geometry.rows * problem.element_size <= _WIDEST_IN_PHASES_BYTES
    has_a_long_fold = problem.recipe.ordered and has_few_rows and chunks >= _FEWEST_CHUNKS_IN_PHASES
    if has_a_long_fold and has_pdl(architecture):
        starts = [int(chunks * fraction) * per_chunk for fraction in _PHASE_STARTS]
    phases = [range(start, stop) for start, stop in pairwise([*starts, count])]
    if problem.folds_only:
        return Splits("fold", split_length, count, phases, has_reads=False, has_folds=True)
    name = f"{reader_name} + fold" if count > 1 else reader_name
    return Splits(name, split_length, count, phases, has_reads=True, has_folds=count > 1)
