"""A sum in the fixed order whose terms arrive one at a time.

The *fixed order* (docs/order.md) adds terms as a binary tree of neighbouring pairs, within *chunks* of 8192
terms, and then the chunks from left to right. A *subtree* is a run of terms whose length is a power of two,
and which starts at a multiple of that length. The tree is *open* while more terms may come.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.recipe import CHUNK
from torch_reduce_ops._core.subtrees import Subtrees, join, split


def _add_to_left(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    """Returns the sum, which overwrites `left` if both are tensors. None stands for zeros."""
    if left is None:
        return right
    return left if right is None else left.add_(right)


class OpenTree:
    """A running sum of the terms from position `start` on. A term or total of None stands for zeros.

    Two sibling subtrees are added as soon as both are complete, as a binary counter carries. So after n terms
    it holds about log2(n) totals.

    For example, after terms 0 to 6 it holds the totals of [0, 4), [4, 6) and [6, 7). Term 7 merges them all
    into [0, 8).
    """

    def __init__(self, start: int = 0) -> None:
        self.end = start  # The position of the next term.
        self.subtrees: list[tuple[Subtrees, Tensor | None]] = []

    def push(self, term: Tensor | None, size: int = 1) -> None:
        """Adds the next term, or the total of the next subtree of `size` terms.

        `size` must be a power of two that divides `self.end`. The caller's tensor is neither kept nor
        changed.
        """
        start, total = self.end, term
        self.end += size
        # A subtree is a right sibling if its start is an odd multiple of its size.
        while size < CHUNK and start % (2 * size) and self.subtrees and self.subtrees[-1][0].size == size:
            _, left_total = self.subtrees.pop()
            start, size, total = start - size, 2 * size, _add_to_left(left_total, total)
        # Later additions overwrite the stored total, so it must be a copy, in at least float32.
        if total is term and total is not None:
            total = total.to(widened(total.dtype), copy=True)
        self.subtrees.append((Subtrees(start, size), total))

    def finish(self, dtype: torch.dtype) -> Tensor | None:
        """Returns the sum of a tree that started at 0, rounded to `dtype`, and empties the tree."""
        total = functools.reduce(_add_to_left, join(self.subtrees, _add_to_left), None)
        self.subtrees = []
        # The fixed order starts from +0.0, which turns a total of -0.0 into +0.0.
        return None if total is None else (total + 0.0).to(dtype)


def sizes_of_subtrees(terms: range) -> list[int]:
    """Returns the sizes of the subtrees that an OpenTree holds once it has been given these terms."""
    # `length` says that more terms follow, so that no subtree extends past `terms.stop`.
    parts = split(terms.start, terms.stop, length=terms.stop + 1)
    return [part.size for part in parts for _ in range(part.count)]
