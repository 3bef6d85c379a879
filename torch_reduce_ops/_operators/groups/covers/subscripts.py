"""Turns the index tensors of `x[i, :, j] = values` into one flat index, for our version of `index_put`.

The *target* is `x`, and the *subscripts* are `i`, `:` and `j`. If `x` has the shape (4, 5, 6), and `i` and
`j` have the shape (7,), then the flat index is `i * 6 + j`, and the values broadcast to (7, 5).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import INDEX_DTYPES


def is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def are_masks(indices: Sequence[Tensor | None]) -> bool:
    """Whether every subscript is a mask or a `:`. Those never name an element twice."""
    return all(index is None or is_mask(index) for index in indices)


def count_indexed_dims(indices: Sequence[Tensor | None]) -> int:
    """Returns how many of the target's dims the subscripts use up. A mask uses as many as it has."""
    return sum(index.dim() if index is not None and is_mask(index) else 1 for index in indices)


class Subscripts(NamedTuple):
    """The subscripts of an `index_put`, as integer tensors on the target's device."""

    target: Tensor
    index_by_dim: dict[int, Tensor]  # The index of each dim of the target whose subscript is not `:`.
    shape: Sequence[int]  # The shape to which the indices broadcast.

    @staticmethod
    def of(target: Tensor, indices: Sequence[Tensor | None]) -> Subscripts | None:
        """Reads a list of subscripts, in which None is a `:`. Returns None if torch will refuse them."""
        index_by_dim, dim = {}, 0
        for index in indices:
            if index is None:
                dim += 1
                continue
            if is_mask(index) and index.shape == target.shape[dim : dim + index.dim()]:
                coordinates = index.nonzero().unbind(1)
            elif index.dtype in INDEX_DTYPES:
                coordinates = (index,)
            else:
                return None
            for coordinate in coordinates:
                is_beside_target = coordinate.device == target.device
                index_by_dim[dim] = coordinate if is_beside_target else coordinate.to(target.device)
                dim += 1
        if not index_by_dim or dim > target.dim():
            return None
        first, *others = index_by_dim.values()
        try:
            shape = torch.broadcast_tensors(first, *others)[0].shape if others else first.shape
        except RuntimeError:
            return None
        return Subscripts(target, index_by_dim, shape)

    @property
    def values_dim(self) -> int:
        """The dim of the values at which the indices' broadcast shape starts.

        As in NumPy, that is the first indexed dim if the indexed dims are adjacent, and otherwise 0. So it is
        1 for `x[:, i, j]`, and 0 for `x[:, i, :, j]`.
        """
        first, last = min(self.index_by_dim), max(self.index_by_dim)
        return first if last - first + 1 == len(self.index_by_dim) else 0

    @property
    def values_shape(self) -> list[int]:
        """The shape to which the values must broadcast."""
        kept = [size for dim, size in enumerate(self.target.shape) if dim not in self.index_by_dim]
        return [*kept[: self.values_dim], *self.shape, *kept[self.values_dim :]]

    @property
    def indexed_sizes(self) -> list[int]:
        return [self.target.shape[dim] for dim in self.index_by_dim]

    def flat_index(self) -> Tensor:
        """Returns a 1-D index that counts through the indexed dims as if they were one dim.

        With several such dims, an index that is out of range is taken modulo its dim's size.
        """
        (size, flat), *others = zip(self.indexed_sizes, self.index_by_dim.values(), strict=True)
        if others:
            flat = flat.long() % size
        for size, index in others:
            flat = torch.add(index % size, flat, alpha=size)
        return flat if flat.dim() == 1 else flat.reshape(-1)

    def flat_values(self, values: Tensor) -> Tensor:
        """Returns the values broadcast, with one dim at `values_dim` that matches the flat index."""
        shape = self.values_shape
        values = values if list(values.shape) == shape else values.expand(shape)
        if len(self.shape) == 1:
            return values
        if not self.shape:  # The indices are 0-d, so the flat index has one element.
            return values.unsqueeze(self.values_dim)
        return values.flatten(self.values_dim, self.values_dim + len(self.shape) - 1)
