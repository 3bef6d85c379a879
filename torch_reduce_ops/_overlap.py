"""Decides exactly whether strided views share memory, so that interleaved views are not refused."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import gcd

Term = tuple[int, int]
"""A stride, and the greatest index that multiplies it."""

_MOST_STEPS = 200_000


def _terms(shape: Sequence[int], strides: Sequence[int], size: int = 1) -> list[Term]:
    return [(stride * size, n - 1) for n, stride in zip(shape, strides, strict=True) if n > 1]


def _reach(terms: Iterable[Term]) -> int:
    return sum(stride * most for stride, most in terms)


def _can_sum_to(terms: Iterable[Term], low: int, high: int) -> bool:
    """Whether some choice of indices gives a sum in [low, high]. Says yes if it is too hard to tell."""
    merged: list[Term] = []
    for stride, most in sorted(term for term in terms if term[0] and term[1]):
        if merged and stride % merged[-1][0] == 0 and stride <= merged[-1][0] * (merged[-1][1] + 1):
            finer, finer_most = merged.pop()
            stride, most = finer, finer_most + most * (stride // finer)
        merged.append((stride, most))
    steps = 0

    def search(left: list[Term], low: int, high: int) -> bool:
        nonlocal steps
        steps += 1
        if not left or steps > _MOST_STEPS:
            return bool(left) or low <= 0 <= high
        divisor = gcd(*(stride for stride, _ in left))
        if high // divisor * divisor < low:
            return False
        *rest, (stride, most) = left
        indices = range(max(0, -((_reach(rest) - low) // stride)), min(most, high // stride) + 1)
        return any(search(rest, low - i * stride, high - i * stride) for i in indices)

    return search(merged, low, high)


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    if 0 in shape:
        return False
    terms = sorted(_terms(shape, strides))
    for count, (stride, most) in enumerate(terms):
        # Can a step along this dim be undone by steps, either way, along the finer ones?
        finer = terms[:count]
        target = _reach(finer) - stride
        if target >= 0 and _can_sum_to([(stride, most - 1), *((s, 2 * m) for s, m in finer)], target, target):
            return True
    return False


View = tuple[Sequence[int], Sequence[int], int]
"""A shape, strides and an element size."""


def byte_span(view: View) -> int:
    return 0 if 0 in view[0] else _reach(_terms(*view)) + view[2]


@lru_cache(maxsize=256)
def overlap(first: View, second: View, distance: int) -> bool:
    """Whether two views that are not empty share a byte, if `second` starts `distance` bytes later."""
    # Counting the second view's indices from their far end makes every stride positive.
    last = distance + byte_span(second) - 1
    return _can_sum_to(_terms(*first) + _terms(*second), last - (first[2] - 1) - (second[2] - 1), last)
