"""What the GPU backends share: facts about the card, and the schedule of a split reduction."""

from __future__ import annotations

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch

from .._geometry import ceil_div, next_power_of_two
from .._problem import CHUNK, Recipe, ReduceProblem

WARP = 32


class Card(NamedTuple):
    multiprocessors: int
    architecture: int  # 90 for sm_90.
    cache_bytes: int  # Of the L2 cache.
    cluster_blocks: int = 1  # The most in a cluster. A MIG slice may hold fewer than the whole GPU.


@cache
def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    architecture = 10 * properties.major + properties.minor
    return Card(properties.multi_processor_count, architecture, properties.L2_cache_size)


def why_no_gpu() -> str | None:
    if torch.version.hip is not None:
        return "runs only on NVIDIA GPUs, and this torch is for ROCm"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA"
    # Unlike is_available(), this leaves the process free to fork.
    return None if torch.cuda.device_count() else "no CUDA device is visible"


def why_too_old(device: torch.device) -> str | None:
    """For the JIT backends. Comes before their other reasons, since no install would mend it."""
    if reason := why_no_gpu():
        return reason
    architecture = card(device).architecture
    return f"needs sm_80 or later, and this GPU is sm_{architecture}" if architecture < 80 else None


def can_overlap(architecture: int) -> bool:
    """Whether a launch may start before the one before it ends."""
    return architecture >= 90


def divisor(value: int) -> tuple[int, int, int]:
    """With these, `n // value == ((n * magic >> 64) + n) >> shift` for every n below 2^63."""
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 64) // value + 1, shift


def accumulator_bytes(recipe: Recipe) -> int:
    return 16 if recipe.indexed else recipe.accumulator.itemsize


def shortest_piece(problem: ReduceProblem) -> int:
    """A fold takes a chunk's pieces in one warp, and the partials must stay under 2% of the input."""
    return max(CHUNK // WARP, 128 * accumulator_bytes(problem.recipe) // problem.element_size)


def pieces_per_chunk(problem: ReduceProblem, piece_length: int) -> int:
    """The width of the trees in a fold."""
    pieces = ceil_div(problem.geometry.length, piece_length)
    return (
        min(CHUNK // piece_length, next_power_of_two(pieces)) if pieces > 1 and problem.recipe.ordered else 1
    )


_FEWEST_CHUNKS_IN_PHASES = 2048
_PHASE_STARTS = (0, 1 / 8, 3 / 8, 3 / 4)


def phases(problem: ReduceProblem, pieces: int, per_chunk: int, architecture: int) -> list[range]:
    """Cuts a row's pieces into ranges that are each read by one launch and folded by the next.

    Adding the chunks from left to right is serial, and can take as long as reading them. Where
    launches can overlap, each range is folded while the next is read.
    """
    chunks, few_rows = pieces // per_chunk, problem.geometry.rows * problem.element_size <= 32
    long_fold = problem.recipe.ordered and few_rows and chunks >= _FEWEST_CHUNKS_IN_PHASES
    if not (long_fold and can_overlap(architecture)):
        return [range(pieces)]
    starts = [int(chunks * share) * per_chunk for share in _PHASE_STARTS]
    return [range(start, stop) for start, stop in pairwise([*starts, pieces])]
