"""What the GPU backends share: facts about the card, and the schedule of a split reduction."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch

from .._problem import ReduceProblem


class Card(NamedTuple):
    multiprocessors: int
    architecture: int  # 90 for sm_90.
    cache_bytes: int  # Of the L2 cache.


@cache
def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    architecture = 10 * properties.major + properties.minor
    return Card(properties.multi_processor_count, architecture, properties.L2_cache_size)


def why_no_gpu() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA"
    # Unlike is_available(), this leaves the process free to fork.
    return None if torch.cuda.device_count() else "no CUDA device is visible"


_CHUNKS_IN_LAST_PHASE = 1024
_LEAST_SHARE_OF_A_PHASE = 0.25


def phases(problem: ReduceProblem, pieces: int, per_chunk: int, can_overlap: bool) -> list[range]:
    """Cuts a row's pieces into ranges that are each read by one launch and folded by the next.

    Adding a chunk's total to the others is serial, and takes about as long as reading 12 KiB. Where
    launches can overlap, each range is folded while the next is read, so they shrink in that ratio.
    """
    starts, bytes_abreast = [0], problem.geometry.rows * problem.element_size
    if can_overlap and problem.recipe.ordered and bytes_abreast <= 32:
        share = _LEAST_SHARE_OF_A_PHASE if bytes_abreast <= 2 else 0.5
        while (chunks_left := (pieces - starts[-1]) // per_chunk) >= 2 * _CHUNKS_IN_LAST_PHASE:
            starts.append(starts[-1] + max(int(chunks_left * share), _CHUNKS_IN_LAST_PHASE) * per_chunk)
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], pieces], strict=True)]
