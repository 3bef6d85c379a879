"""Which weights attention's dropout keeps, in torch operators. docs/attention.md gives the formula.

The choice is a hash of the head's seed, the query's number and the key's number. So no mask is stored: the
backward pass computes the same hash again.
"""

from __future__ import annotations

from torch import Tensor

from .visibility import arange_like

QUERY_STEP, KEY_STEP, SECOND_QUERY_STEP = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x7FEB352D, 0x846CA68B
_LOW_32_BITS = 2**32 - 1


def threshold(probability: float) -> int:
    """Returns the number below which a weight's hash drops it."""
    return min(int(probability * 2**32), _LOW_32_BITS)


def factor(probability: float) -> float:
    """Returns the factor of the weights that are kept."""
    return 1 / (1 - probability) if probability < 1 else 0.0


def kept(seeds: Tensor, queries: int, keys: int, lowest_kept: int) -> Tensor:
    """Returns whether each weight is kept, in the shape (*seeds.shape, queries, keys)."""
    seeds = seeds[..., None, None]
    query = arange_like(seeds, queries)[:, None]
    key = arange_like(seeds, keys)
    # The products wrap around in 64 bits, which leaves their low 32 bits right.
    mixed = (seeds + query * QUERY_STEP + key * KEY_STEP) & _LOW_32_BITS
    mixed = (mixed ^ (mixed >> 16)) * FIRST_MULTIPLIER + (seeds >> 32) + query * SECOND_QUERY_STEP
    mixed = mixed & _LOW_32_BITS
    return ((mixed ^ (mixed >> 15)) * SECOND_MULTIPLIER) & _LOW_32_BITS >= lowest_kept
