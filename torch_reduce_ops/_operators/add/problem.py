"""An add as its kernels see it: a dtype, and a layout collapsed to a few dims."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch

from torch_reduce_ops._core.geometry import VECTOR_BYTES, Dim, collapse

ADD_RANK = 4


class AddGeometry(NamedTuple):
    """Sizes and each operand's strides, from `out`'s fastest dim. Unused dims have size 1, stride 0."""

    sizes: tuple[int, ...]
    left_strides: tuple[int, ...]
    right_strides: tuple[int, ...]
    out_strides: tuple[int, ...]

    @property
    def count(self) -> int:  # type: ignore[override]
        return prod(self.sizes)

    @property
    def rank(self) -> int:
        return max(1, sum(size > 1 for size in self.sizes))

    @property
    def flat(self) -> bool:
        return self.rank == 1 and self.left_strides[0] == self.right_strides[0] == self.out_strides[0] == 1

    @property
    def transposed(self) -> bool:
        """Whether `right` is fastest along dim 1, so that square tiles pay."""
        return min(self.sizes[:2]) >= 16 and 0 < self.right_strides[1] < self.right_strides[0]

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        return self[1:]


def _fastest(dims: Sequence[Dim], operand: int) -> int:
    moving = [(dim[operand], index) for index, dim in enumerate(dims) if dim[operand]]
    return min(moving)[1] if moving and dims[0][operand] else 0


def add_geometry(dims: Sequence[Dim]) -> tuple[AddGeometry, bool] | None:
    """The geometry, and whether it swaps the inputs. None if the layout has too many dims.

    `dims` has left, right and out strides. An input that lies across `out` becomes `right`, with its
    fastest dim second.
    """
    dims = collapse(sorted(dims, key=lambda dim: dim[3], reverse=True))[::-1]
    if not dims:
        dims.append((1, 1, 1, 1))
    if len(dims) > ADD_RANK:
        return None
    swapped = _fastest(dims, 1) > 0 and _fastest(dims, 2) == 0
    if across := _fastest(dims, 1 if swapped else 2):
        dims.insert(1, dims.pop(across))
    sizes, left, right, out = zip(*dims, *[(1, 0, 0, 0)] * (ADD_RANK - len(dims)), strict=True)
    return AddGeometry(sizes, *((right, left) if swapped else (left, right)), out), swapped


@dataclass(frozen=True)
class AddProblem:
    device: torch.device
    dtype: torch.dtype
    geometry: AddGeometry
    misalignments: tuple[int, int, int]

    @property
    def in_vectors(self) -> bool:
        """Whether every operand moves in aligned vectors along the fastest dim, or is broadcast along it."""
        g, per_vector = self.geometry, VECTOR_BYTES // self.dtype.itemsize
        return (g.flat or g.sizes[0] % per_vector == 0) and all(
            strides[0] == 0
            or (strides[0] == 1 and not offset and not any(s % per_vector for s in strides[1:]))
            for strides, offset in zip(g.strides, self.misalignments, strict=True)
        )
