"""Cuts a slice of a row into whole subtrees of the fixed order, and joins them again. Pure."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from torch_reduce_ops._core.recipe import CHUNK

Total = TypeVar("Total")


class Subtrees(NamedTuple):
    """`count` neighbouring subtrees of `size` elements. Only whole chunks come several at a time."""

    start: int
    size: int
    count: int = 1  # type: ignore[assignment]


def split(start: int, stop: int, length: int) -> Iterator[Subtrees]:
    """The largest subtrees within [start, stop) of a row. The row's end may cut the last one short."""
    while start < stop:
        size = min(start & -start or CHUNK, CHUNK)
        if size == CHUNK and stop - start >= CHUNK:
            count = (stop - start) // CHUNK
            yield Subtrees(start, CHUNK, count)
            start += count * CHUNK
            continue
        while stop < length and start + size > stop:
            size //= 2
        yield Subtrees(start, size)
        start += size


def join(
    parts: Iterable[tuple[Subtrees, Total]], combine: Callable[[Total, Total], Total]
) -> Iterator[Total]:
    """From the totals of a whole row's subtrees, in order, to those of its chunks."""
    unfinished: list[tuple[int, Total]] = []
    for (_, size, _), total in parts:
        while unfinished and unfinished[-1][0] == size:
            size, total = 2 * size, combine(unfinished.pop()[1], total)
        if size == CHUNK:
            yield total
        else:
            unfinished.append((size, total))
    if unfinished:
        total = unfinished.pop()[1]
        while unfinished:
            total = combine(unfinished.pop()[1], total)
        yield total
