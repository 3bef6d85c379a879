"""Integer arithmetic on sizes and strides, which planners share. Nothing here takes a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

VECTOR_BYTES = 16
"""The size of the widest load. A plan knows each tensor's address modulo this."""

Dim = tuple[int, ...]
"""One dim that several operands share: its size, followed by its stride in each operand."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, step: int) -> int:
    """Returns the smallest multiple of `step` that is at least `n`."""
    return ceil_div(n, step) * step


def next_power_of_two(n: int) -> int:
    """Returns the smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def previous_power_of_two(n: int) -> int:
    """Returns the largest power of two that is at most `n`, or 1 if there is none."""
    return 1 << (max(n, 1).bit_length() - 1)


def dense_strides(sizes: Sequence[int], fastest_first: Iterable[int]) -> tuple[int, ...]:
    """Returns the strides of a tensor without gaps. `fastest_first` lists its dims by increasing stride."""
    strides, stride = [0] * len(sizes), 1
    for dim in fastest_first:
        strides[dim] = stride
        stride = stride * sizes[dim]
    return tuple(strides)


def contiguous_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of a row-major tensor."""
    return dense_strides(sizes, reversed(range(len(sizes))))


def collapse(dims: Iterable[Dim]) -> list[Dim]:
    """Returns the fewest dims that visit the same elements in the same order. The slowest dim comes first.

    Dims of size 1 are dropped. Two neighbours merge if, in every operand, a step along the slower one is as
    long as the whole of the faster one. So [(2, 12), (3, 4)] becomes [(6, 4)].

    Each Dim is (size, stride in each operand), and `dims` must also have the slowest dim first.
    """
    merged: list[Dim] = []
    for size, *strides in dims:
        if size == 1:
            continue
        if merged and list(merged[-1][1:]) == [size * stride for stride in strides]:
            size *= merged.pop()[0]
        merged.append((size, *strides))
    return merged
