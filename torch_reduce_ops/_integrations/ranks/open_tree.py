"""A sum in the fixed order whose terms come one at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.recipe import CHUNK
from torch_reduce_ops._core.subtrees import Subtrees


def _add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    if left is None or right is None:
        return right if left is None else left
    return left.add_(right)


class OpenTree:
    """Holds only the subtrees that are not yet joined. None stands for zeros."""

    def __init__(self, start: int = 0) -> None:
        self.end = start
        self.subtrees: list[tuple[Subtrees, Tensor | None]] = []

    def push(self, total: Tensor | None, size: int = 1) -> None:
        """The next term, or the total of the next whole subtree. The caller may reuse its memory."""
        given, start, self.end = total, self.end, self.end + size
        while size < CHUNK and start % (2 * size) and self.subtrees and self.subtrees[-1][0].size == size:
            start, size, total = start - size, 2 * size, _add(self.subtrees.pop()[1], total)
        if total is given and total is not None:
            total = total.to(widened(total.dtype), copy=True)
        self.subtrees.append((Subtrees(start, size), total))

    def finish(self, dtype: torch.dtype) -> Tensor | None:
        """For a tree that started at 0. It is empty afterwards."""
        total = None
        while self.subtrees and self.subtrees[-1][0].size < CHUNK:
            total = _add(self.subtrees.pop()[1], total)
        chunks, self.subtrees = [each for _, each in self.subtrees], []
        total = functools.reduce(_add, [*chunks, total])
        # The order starts from +0.0, which a total of -0.0 shows.
        return None if total is None else (total + 0.0).to(dtype)


def sizes_of_subtrees(share: Iterable[int]) -> list[int]:
    """Those that an OpenTree holds after these consecutive terms."""
    tree = None
    for index in share:
        tree = tree or OpenTree(index)
        tree.push(None)
    return [part.size for part, _ in tree.subtrees] if tree else []
