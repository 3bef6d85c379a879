"""Decides exactly whether strided views share memory, so that interleaved views are not refused."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import gcd

Term = tuple[int, int]
"""A stride, and the greatest index that multiplies it."""

_MOST_STEPS = 20_000


def _terms(shape: Sequence[int], strides: Sequence[int], size: int = 1) -> list[Term]:
    return [(stride * size, n - 1) for n, stride in zip(shape, strides, strict=True) if n > 1]


def _reach(terms: Iterable[Term]) -> int:
    return sum(stride * most for stride, most in terms)


def _choices(term: Term, others: Sequence[Term], total: int) -> range:
    """The term's indices that leave the others a total within their reach, and a multiple of their gcd."""
    stride, most = term
    divisor = gcd(*(each for each, _ in others)) or stride
    common = gcd(stride, divisor)
    if total % common:
        return range(0)
    step = divisor // common
    residue = total // common * pow(stride // common, -1, step)
    lowest = max(0, -((_reach(others) - total) // stride))
    return range(lowest + (residue - lowest) % step, min(most, total // stride) + 1, step)


def _every_sum(terms: Iterable[Term]) -> int:
    """As a set of bits."""
    sums = 1
    for stride, most in terms:
        covered = 0
        while covered < most:
            more = min(covered + 1, most - covered)
            sums |= sums << more * stride
            covered += more
    return sums


def _can_sum_to(terms: Iterable[Term], total: int) -> bool:
    """Whether some choice of indices gives this sum of index times stride."""
    merged: list[Term] = []
    for stride, most in sorted(term for term in terms if term[0] and term[1]):
        if merged and stride % merged[-1][0] == 0 and stride <= merged[-1][0] * (merged[-1][1] + 1):
            finer, finer_most = merged.pop()
            stride, most = finer, finer_most + most * (stride // finer)
        merged.append((stride, most))

    def search(left: list[Term], total: int) -> Iterator[bool]:
        """Yields at each step whether it has found a choice. The term with the fewest choices goes first."""
        yield not left and total == 0
        splits = [(term, left[:at] + left[at + 1 :]) for at, term in enumerate(left)]
        if splits:
            term, others = min(splits, key=lambda split: len(_choices(split[0], split[1], total)))
            for index in _choices(term, others, total):
                yield from search(others, total - index * term[0])

    for steps, found in enumerate(search(merged, total)):
        if found:
            return True
        if steps == _MOST_STEPS:  # Only strides with no pattern get here. This takes a bit for each byte.
            return total >= 0 and bool(_every_sum(merged) >> total & 1)
    return False


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    if 0 in shape:
        return False
    terms = sorted(_terms(shape, strides))
    for count, (stride, most) in enumerate(terms):
        # Can a step along this dim be undone by steps, either way, along the finer ones?
        finer = terms[:count]
        target = _reach(finer) - stride
        if target >= 0 and _can_sum_to([(stride, most - 1), *((s, 2 * m) for s, m in finer)], target):
            return True
    return False


View = tuple[Sequence[int], Sequence[int], int]
"""A shape, strides and an element size."""


def byte_span(view: View) -> int:
    shape, strides, size = view
    return 0 if 0 in shape else (sum(map(operator.mul, shape, strides)) - sum(strides) + 1) * size


@lru_cache(maxsize=256)
def overlap(first: View, second: View, distance: int) -> bool:
    """Whether two views that are not empty share a byte, if `second` starts `distance` bytes later."""
    # Counting the second view's indices from their far end makes every stride positive.
    last = distance + byte_span(second) - 1
    within_elements = 1, first[2] + second[2] - 2
    return _can_sum_to([*_terms(*first), *_terms(*second), within_elements], last)
