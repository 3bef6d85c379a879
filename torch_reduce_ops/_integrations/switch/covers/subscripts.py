"""Turns the index tensors of `x[i, :, j] = values` into one flat index, for the covers of `index_put`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

INDEX_DTYPES = torch.int32, torch.int64
_MASK_DTYPES = torch.bool, torch.uint8


def are_masks(indices: Sequence[Tensor | None]) -> bool:
    """Masks alone never name a place twice."""
    return all(each is None or each.dtype in _MASK_DTYPES for each in indices)


class Subscripts(NamedTuple):
    """Integer index tensors, by the dim of the target that each picks along."""

    target: Tensor
    by_dim: dict[int, Tensor]
    shape: Sequence[int]  # To which they broadcast.

    @staticmethod
    def of(target: Tensor, indices: Sequence[Tensor | None]) -> Subscripts | None:
        """None for indices that torch will refuse."""
        by_dim, dim = {}, 0
        for index in indices:
            if index is None:
                dim += 1
                continue
            is_mask = index.dtype in _MASK_DTYPES
            if not (
                index.shape == target.shape[dim : dim + index.dim()]
                if is_mask
                else index.dtype in INDEX_DTYPES
            ):
                return None
            for each in index.nonzero().unbind(1) if is_mask else [index]:
                by_dim[dim], dim = each if each.device == target.device else each.to(target.device), dim + 1
        if not by_dim or dim > target.dim():
            return None
        first, *others = by_dim.values()
        try:
            return Subscripts(
                target, by_dim, torch.broadcast_tensors(first, *others)[0].shape if others else first.shape
            )
        except RuntimeError:
            return None

    @property
    def dim(self) -> int:
        """Where the indices' dims stand among the values'. They come first unless they are neighbours."""
        first, last = min(self.by_dim), max(self.by_dim)
        return first if last - first + 1 == len(self.by_dim) else 0

    @property
    def values_shape(self) -> list[int]:
        kept = [size for dim, size in enumerate(self.target.shape) if dim not in self.by_dim]
        return [*kept[: self.dim], *self.shape, *kept[self.dim :]]

    def flat_index(self) -> Tensor:
        """It counts through the dims that are picked along as if they were one.

        With several such dims, an index that is out of range is taken modulo its dim's size.
        """
        (dim, index), *others = self.by_dim.items()
        if others:
            index = index.long() % self.target.shape[dim]
        for dim, other in others:
            index = torch.add(other % self.target.shape[dim], index, alpha=self.target.shape[dim])
        return index if index.dim() == 1 else index.reshape(-1)

    def flat_values(self, values: Tensor) -> Tensor:
        """With one dim, `dim`, in place of the indices' dims."""
        shape = self.values_shape
        values = values if list(values.shape) == shape else values.expand(shape)
        if len(self.shape) == 1:
            return values
        return (
            values.flatten(self.dim, self.dim + len(self.shape) - 1)
            if self.shape
            else values.unsqueeze(self.dim)
        )
