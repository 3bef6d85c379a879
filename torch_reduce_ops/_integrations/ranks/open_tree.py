"""A sum in the fixed order whose terms come one at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.recipe import CHUNK

from .subtrees import Subtrees


class OpenTree:
    """Holds only the subtrees that are not yet joined. None stands for zeros."""

    def __init__(self, start: int = 0) -> None:
        self.end = start
        self.subtrees: list[tuple[Subtrees, Tensor | None]] = []
        self._own: Tensor | None = None  # The latest sum, which no one else holds.

    def _add(self, left: Tensor | None, right: Tensor | None) -> Tensor | None:
        if left is None or right is None:
            return right if left is None else left
        self._own = (right if right is self._own else right.to(widened(right.dtype), copy=True)).add_(left)
        return self._own

    def push(self, total: Tensor | None, size: int = 1) -> None:
        """The next term, or the total of the next whole subtree."""
        start, self.end = self.end, self.end + size
        while size < CHUNK and start % (2 * size) and self.subtrees and self.subtrees[-1][0].size == size:
            start, size, total = start - size, 2 * size, self._add(self.subtrees.pop()[1], total)
        self.subtrees.append((Subtrees(start, size), total))
        self._own = None

    def finish(self, dtype: torch.dtype) -> Tensor | None:
        """For a tree that started at 0. It is empty afterwards."""
        total = None
        while self.subtrees and self.subtrees[-1][0].size < CHUNK:
            total = self._add(self.subtrees.pop()[1], total)
        chunks, self.subtrees = [each for _, each in self.subtrees], []
        total, self._own = functools.reduce(self._add, [*chunks, total]), None
        # The order starts from +0.0, which a total of -0.0 shows.
        return None if total is None else (total + 0.0).to(dtype)


def sizes_of_subtrees(share: Iterable[int]) -> list[int]:
    """Those that an OpenTree holds after these consecutive terms."""
    tree = None
    for index in share:
        tree = tree or OpenTree(index)
        tree.push(None)
    return [part.size for part, _ in tree.subtrees] if tree else []
