"""The parts of csrc/cuda/launch.h that every plan has."""

from __future__ import annotations

from enum import IntEnum

from ..._geometry import ceil_div
from ..gpu import Card, can_overlap

MAX_THREADS = 256
MOST_SHARED_BYTES = 48 * 1024


class Overlap(IntEnum):
    NONE = 0
    STARTUP = 1
    WORK = 2


def launch_shape(
    card: Card,
    blocks: int,
    block: tuple[int, ...],
    shared_bytes: int = 0,
    overlap: Overlap = Overlap.STARTUP,
    cluster: int = 1,
) -> tuple[int, ...]:
    overlap = overlap if can_overlap(card.architecture) else Overlap.NONE
    return blocks, *(*block, 1, 1)[:3], shared_bytes, overlap, cluster


def small_divisor(value: int) -> tuple[int, int]:
    """With these, `n // value == 2 * n * magic >> 32` while `n * value` is below 2^31."""
    return value, ceil_div(1 << 31, value)
