"""Cuts a slice of a row into whole subtrees of the fixed order, and joins their totals again.

A *row* is the elements of one sum. The *fixed order* (docs/order.md) cuts it into *chunks* of 8192, sums each
chunk as a balanced binary tree, and adds the chunks from left to right. So a run of elements is a *subtree*
if its length is a power of two, at most a chunk, and it starts at a multiple of that length. Whoever holds a
subtree can sum it alone, without changing a bit of the row's sum.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from .recipe import CHUNK

Total = TypeVar("Total")


class Subtrees(NamedTuple):
    """`count` neighbouring subtrees of `size` elements each. Only whole chunks come several at a time."""

    start: int
    size: int
    count: int = 1  # type: ignore[assignment]


def split(start: int, stop: int, length: int) -> Iterator[Subtrees]:
    """Yields the largest subtrees that cover [start, stop), in a row of `length` elements.

    The row's last subtree may extend past the row's end, where it has no elements.

    For example, [3, 13) of a longer row gives [3, 4), [4, 8), [8, 12) and [12, 13). If the row ends at 13, it
    gives [3, 4), [4, 8) and [8, 16).
    """
    while start < stop:
        # The lowest set bit of `start` is the largest size to which it is aligned.
        size = CHUNK if start % CHUNK == 0 else start & -start
        count = max((stop - start) // CHUNK, 1) if size == CHUNK else 1
        while stop < length and start + size > stop:
            size //= 2
        yield Subtrees(start, size, count)
        start += size * count


def join(
    parts: Iterable[tuple[Subtrees, Total]], combine: Callable[[Total, Total], Total]
) -> Iterator[Total]:
    """Yields the totals of a row's chunks, given all of the row's subtrees in order, each with its total.

    The total of a part that is several whole chunks is yielded unchanged, as one item.
    """
    # This stack has the size and total of each subtree that still waits for its right sibling.
    open_subtrees: list[tuple[int, Total]] = []
    for part, total in parts:
        size = part.size
        while open_subtrees and open_subtrees[-1][0] == size:
            _, left_total = open_subtrees.pop()
            size, total = 2 * size, combine(left_total, total)
        if size == CHUNK:
            yield total
        else:
            open_subtrees.append((size, total))
    if open_subtrees:  # The last chunk is short, so its subtrees are combined from the smallest on.
        _, total = open_subtrees.pop()
        for _, left_total in reversed(open_subtrees):
            total = combine(left_total, total)
        yield total
