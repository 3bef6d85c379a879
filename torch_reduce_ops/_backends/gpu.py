"""What the GPU backends share: facts about the card, and the schedule of a split reduction."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch

from .._problem import ReduceProblem


class Card(NamedTuple):
    multiprocessors: int
    architecture: int  # 90 for sm_90.


@cache
def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, 10 * properties.major + properties.minor)


def why_no_gpu() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA"
    # Unlike is_available(), this leaves the process free to fork.
    return None if torch.cuda.device_count() else "no CUDA device is visible"


_CHUNKS_IN_LAST_PHASE = 1024


def phases(problem: ReduceProblem, pieces: int, per_chunk: int, can_overlap: bool) -> list[range]:
    """Cuts a row's pieces into ranges that are each read by one launch and folded by the next.

    Adding the chunks from left to right is serial, and takes nearly half as long as reading them.
    Where launches can overlap, each range is folded while the next, half as long, is read.
    """
    starts = [0]
    if can_overlap and problem.recipe.ordered and problem.geometry.rows * problem.element_size <= 32:
        while (chunks_left := (pieces - starts[-1]) // per_chunk) >= 2 * _CHUNKS_IN_LAST_PHASE:
            starts.append(starts[-1] + chunks_left // 2 * per_chunk)
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], pieces], strict=True)]
