"""How the GPU backends split long rows. Each split is reduced to a partial, and a fold combines those."""

from __future__ import annotations

from itertools import pairwise

from torch_reduce_ops._backends.gpu import WARP, accumulator_bytes, has_pdl
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from .problem import ReduceProblem

_INPUT_PER_PARTIAL = 128
"""In bytes to a byte. A row just over one split has two partials, and scratch is promised to be under 2%."""


def shortest_split(problem: ReduceProblem) -> int:
    """A fold takes a chunk's splits in one warp."""
    return max(CHUNK // WARP, _INPUT_PER_PARTIAL * accumulator_bytes(problem.recipe) // problem.element_size)


def splits_per_chunk(problem: ReduceProblem, split_length: int) -> int:
    """The width of the trees in a fold."""
    splits = ceil_div(problem.geometry.length, split_length)
    return (
        min(CHUNK // split_length, next_power_of_two(splits)) if splits > 1 and problem.recipe.ordered else 1
    )


_FEWEST_CHUNKS_IN_PHASES = 2048
_WIDEST_IN_PHASES_BYTES = 32
"""With shorter or more rows, the fold is a small part of the time."""

_PHASE_STARTS = (0, 1 / 8, 3 / 8, 3 / 4)
"""The first phase is short, so that folding starts early."""


def phases(problem: ReduceProblem, splits: int, per_chunk: int, architecture: int) -> list[range]:
    """Cuts a row's splits into ranges that are each read by one launch and folded by the next.

    Adding the chunks from left to right is serial, and can take as long as reading them. Where
    launches can overlap, each range is folded while the next is read.
    """
    chunks, few_rows = (
        splits // per_chunk,
        problem.geometry.rows * problem.element_size <= _WIDEST_IN_PHASES_BYTES,
    )
    long_fold = problem.recipe.ordered and few_rows and chunks >= _FEWEST_CHUNKS_IN_PHASES
    if not (long_fold and has_pdl(architecture)):
        return [range(splits)]
    starts = [int(chunks * share) * per_chunk for share in _PHASE_STARTS]
    return [range(start, stop) for start, stop in pairwise([*starts, splits])]
