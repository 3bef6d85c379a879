"""AddProblem, which describes an add to a backend: a dtype, and a layout merged into at most four dims."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch

from torch_reduce_ops._core.geometry import VECTOR_BYTES, Dim, collapse

ADD_RANK = 4
_SHORTEST_TRANSPOSED_SIDE = 16


class AddGeometry(NamedTuple):
    """The sizes and each operand's strides, from the fastest dim of `out` on.

    There are always ADD_RANK dims. An unused one has size 1 and strides of 0.
    """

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
        """Whether all three operands are contiguous."""
        return self.rank == 1 and self.left_strides[0] == self.right_strides[0] == self.out_strides[0] == 1

    @property
    def transposed(self) -> bool:
        """Whether `right` is fastest along dim 1, and both dims are long enough for square tiles to pay."""
        is_large = min(self.sizes[:2]) >= _SHORTEST_TRANSPOSED_SIDE
        return is_large and 0 < self.right_strides[1] < self.right_strides[0]

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        return self.left_strides, self.right_strides, self.out_strides


def _fastest_dim(strides: Sequence[int]) -> int:
    """Returns the dim with an input's smallest stride other than 0, or 0 if it is broadcast along dim 0."""
    return strides.index(min(stride for stride in strides if stride)) if strides[0] else 0


def add_geometry(dims: Sequence[Dim]) -> tuple[AddGeometry, bool] | None:
    """Returns the collapsed layout and whether it swaps the inputs, or None if too many dims are left.

    Each of `dims` is (size, left stride, right stride, out stride). If an input is transposed against `out`,
    it becomes `right`, and its fastest dim becomes dim 1.

    For example, take a contiguous `left` and `out` of shape (64, 128), and a `right` with strides (1, 64).
    The sizes are then (128, 64, 1, 1), `left_strides` is (1, 128, 0, 0), and `right_strides` is (64, 1, 0,
    0).
    """
    dims = collapse(sorted(dims, key=lambda dim: dim[-1], reverse=True))[::-1]
    if not dims:
        dims.append((1, 1, 1, 1))
    if len(dims) > ADD_RANK:
        return None
    dims += [(1, 0, 0, 0)] * (ADD_RANK - len(dims))
    _, left, right, _ = zip(*dims, strict=True)
    swaps_inputs = _fastest_dim(left) > 0 and _fastest_dim(right) == 0
    if transposed_dim := _fastest_dim(left if swaps_inputs else right):
        dims.insert(1, dims.pop(transposed_dim))
    sizes, left, right, out = zip(*dims, strict=True)
    geometry = AddGeometry(sizes, right, left, out) if swaps_inputs else AddGeometry(sizes, left, right, out)
    return geometry, swaps_inputs


@dataclass(frozen=True)
class AddProblem:
    """An add of at least one element. Its buffers are "left", "right" and "out", which all have `dtype`."""

    device: torch.device
    dtype: torch.dtype
    geometry: AddGeometry
    misalignments: tuple[int, int, int]  # The addresses of left, right and out, modulo VECTOR_BYTES.

    @property
    def in_vectors(self) -> bool:
        """Whether each operand can be moved in aligned vectors along dim 0, or is broadcast along it."""
        width = VECTOR_BYTES // self.dtype.itemsize
        for (stride, *others), misalignment in zip(self.geometry.strides, self.misalignments, strict=True):
            if stride != 0 and (stride != 1 or misalignment or any(other % width for other in others)):
                return False
        return self.geometry.flat or self.geometry.sizes[0] % width == 0
