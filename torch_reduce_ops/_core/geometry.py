"""Arithmetic on sizes and strides. Pure: no tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

VECTOR_BYTES = 16
"""The widest load. A plan knows how far each tensor's address is from a multiple of it."""

Dim = tuple[int, ...]
"""A size, then its stride in each operand."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, step: int) -> int:
    return ceil_div(n, step) * step


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def previous_power_of_two(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def dense_strides(sizes: Sequence[int], fastest_first: Iterable[int]) -> tuple[int, ...]:
    strides, step = [0] * len(sizes), 1
    for dim in fastest_first:
        strides[dim] = step
        step = step * sizes[dim]
    return tuple(strides)


def contiguous_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(sizes, reversed(range(len(sizes))))


def collapse(dims: Iterable[Dim]) -> list[Dim]:
    """Drops dims of size 1 and merges neighbours that every operand allows. Slowest dim first."""
    merged: list[Dim] = []
    for size, *strides in dims:
        if size == 1:
            continue
        if merged and all(slow == size * fast for slow, fast in zip(merged[-1][1:], strides, strict=True)):
            size *= merged.pop()[0]
        merged.append((size, *strides))
    return merged
