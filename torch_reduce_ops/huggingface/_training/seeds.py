"""Derives a seed for each piece of work from what identifies that piece, and never from the rank."""

from __future__ import annotations

import hashlib

from transformers import set_seed


def seed_for(*identity: int | str) -> int:
    """Returns a seed of 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=8).digest(), "little") >> 1


def seed_generators(*identity: int | str) -> None:
    """Seeds the global generators of Python, NumPy and torch."""
    set_seed(seed_for(*identity) % 2**32)
