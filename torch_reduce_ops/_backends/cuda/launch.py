"""The parts of csrc/cuda/launch.h that every plan has."""

from __future__ import annotations

from enum import IntEnum

from ..._geometry import ceil_div
from ..gpu import Card

WARP = 32
MAX_THREADS = 256


class Overlap(IntEnum):
    NONE = 0
    STARTUP = 1
    WORK = 2


def can_overlap(card: Card) -> bool:
    return card.architecture >= 90


def launch_shape(
    card: Card, blocks: int, block: tuple[int, ...], shared_bytes: int = 0, overlap: Overlap = Overlap.STARTUP
) -> tuple[int, ...]:
    return blocks, *(*block, 1, 1)[:3], shared_bytes, overlap if can_overlap(card) else Overlap.NONE


def divisor(value: int) -> tuple[int, int, int]:
    """With these, `n // value == ((n * magic >> 64) + n) >> shift` for every n below 2^63."""
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 64) // value + 1, shift


def small_divisor(value: int) -> tuple[int, int]:
    """With these, `n // value == 2 * n * magic >> 32` while `n * value` is below 2^31."""
    return value, ceil_div(1 << 31, value)
