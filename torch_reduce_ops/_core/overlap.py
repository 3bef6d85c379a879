"""Decides exactly whether strided views share memory, so that interleaved views need not be refused.

An element's address is a sum of terms, each an index times a stride. So whether two elements coincide is a
question about a linear equation in bounded integers, which `_can_sum_to` answers.

For example, take `x[0::2]` and `x[1::2]` of 8 bytes. They would overlap if 2 * i == 1 + 2 * j for some i and
j from 0 to 3. That has no solution, although their ranges of addresses do overlap.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from .geometry import ceil_div

View = tuple[Sequence[int], Sequence[int], int]
"""A shape, its strides in elements, and the size of an element in bytes."""

_MOST_STEPS = 20_000  # After this many steps, the search gives way to listing every sum.


class _Term(NamedTuple):
    """Stands for `index * stride`, with any index from 0 to `max_index`."""

    stride: int
    max_index: int


def _terms(shape: Sequence[int], strides: Sequence[int], itemsize: int = 1) -> list[_Term]:
    return [
        _Term(stride * itemsize, size - 1) for size, stride in zip(shape, strides, strict=True) if size > 1
    ]


def _largest_sum(terms: Iterable[_Term]) -> int:
    return sum(term.stride * term.max_index for term in terms)


def _candidate_indices(term: _Term, others: Sequence[_Term], total: int) -> range:
    """Returns the indices of `term` after which the other terms might still make up the rest of `total`.

    That rest must lie between 0 and their largest sum, and be a multiple of the gcd of their strides.
    """
    others_gcd = gcd(*(other.stride for other in others)) or term.stride
    common = gcd(term.stride, others_gcd)
    if total % common:
        return range(0)
    # The solutions of `index * stride == total (mod others_gcd)` are `residue` plus any multiple of `step`.
    step = others_gcd // common
    residue = total // common * pow(term.stride // common, -1, step)
    lowest = max(0, ceil_div(total - _largest_sum(others), term.stride))
    highest = min(term.max_index, total // term.stride)
    return range(lowest + (residue - lowest) % step, highest + 1, step)


def _search(terms: list[_Term], total: int) -> Iterator[bool]:
    """Searches depth first for indices that give `total`, and yields at each step whether it has found them.

    Yielding lets the caller count the steps and give up. The term with the fewest candidates is tried first.
    """
    yield not terms and total == 0
    choices = [(term, terms[:position] + terms[position + 1 :]) for position, term in enumerate(terms)]
    if choices:
        term, others = min(choices, key=lambda choice: len(_candidate_indices(choice[0], choice[1], total)))
        for index in _candidate_indices(term, others, total):
            yield from _search(others, total - index * term.stride)


def _every_sum(terms: Iterable[_Term]) -> int:
    """Returns an integer in which bit n is set if the terms can sum to n."""
    sums = 1
    for term in terms:
        max_so_far = 0  # Each round doubles the range of the term's indices that `sums` includes.
        while max_so_far < term.max_index:
            more = min(max_so_far + 1, term.max_index - max_so_far)
            sums |= sums << (more * term.stride)
            max_so_far += more
    return sums


def _can_sum_to(terms: Iterable[_Term], total: int) -> bool:
    """Returns whether some choice of indices makes the terms sum to `total`."""
    merged: list[_Term] = []
    for term in sorted(term for term in terms if term.stride and term.max_index):
        # If the finer term fills the gaps between this term's steps, the two act as one longer term. For
        # example, 1 * (0..3) + 4 * (0..2) gives the same sums as 1 * (0..11).
        if merged and term.stride % merged[-1].stride == 0:
            finer, ratio = merged[-1], term.stride // merged[-1].stride
            if ratio <= finer.max_index + 1:
                merged[-1] = _Term(finer.stride, finer.max_index + term.max_index * ratio)
                continue
        merged.append(term)
    for steps, is_solved in enumerate(_search(merged, total)):
        if is_solved:
            return True
        # Only irregular strides take this long. Listing every sum needs a bit of memory per byte of the
        # views.
        if steps == _MOST_STEPS:
            return total >= 0 and bool((_every_sum(merged) >> total) & 1)
    return False


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Returns whether two elements of a view have the same address."""
    if 0 in shape:
        return False
    terms = sorted(_terms(shape, strides))
    for position, term in enumerate(terms):
        # Can one or more steps along this dim be undone by steps, either way, along the finer dims? Shifting
        # the finer indices from [-max, max] to [0, 2 * max] makes that a question for `_can_sum_to`.
        finer_terms = terms[:position]
        total = _largest_sum(finer_terms) - term.stride
        if total >= 0:
            either_way = [_Term(finer.stride, 2 * finer.max_index) for finer in finer_terms]
            if _can_sum_to([_Term(term.stride, term.max_index - 1), *either_way], total):
                return True
    return False


def byte_span(view: View) -> int:
    """Returns the number of bytes from the start of a view's first element to the end of its last."""
    shape, strides, itemsize = view
    return 0 if 0 in shape else (sum(map(operator.mul, shape, strides)) - sum(strides) + 1) * itemsize


@lru_cache(maxsize=256)
def overlap(first: View, second: View, distance: int) -> bool:
    """Returns whether two non-empty views share a byte, if `second` starts `distance` bytes after `first`."""
    # Let a be a byte's offset from the start of `first`, and b a byte's offset back from the end of `second`.
    # They are the same byte if a + b == last_byte, in which every stride is positive.
    last_byte = distance + byte_span(second) - 1
    (_, _, first_itemsize), (_, _, second_itemsize) = first, second
    bytes_within_elements = _Term(1, first_itemsize + second_itemsize - 2)
    return _can_sum_to([*_terms(*first), *_terms(*second), bytes_within_elements], last_byte)
