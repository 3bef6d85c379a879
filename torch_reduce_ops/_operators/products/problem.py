"""A batch of matrix products, as every backend is handed it."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch

from torch_reduce_ops._core.geometry import ceil_div

RUN = 32768
"""The shared dim is accumulated in runs of this length, whose totals are added from left to right."""


class Ragged(IntEnum):
    """The dim that a grouped product's offsets cut. Group g is then matrix g of the inner batch dim."""

    NONE = 0
    ROWS = 1
    DEPTH = 2


class Matrices(NamedTuple):
    place: int  # Among the kernel's tensors, or -1 if there is none.
    outer_stride: int = 0
    inner_stride: int = 0
    row_stride: int = 0
    column_stride: int = 0

    def transposed(self) -> Matrices:
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)


class Product(NamedTuple):
    """`out = (left @ right) * alpha + bias * beta`, for each of `outer * inner` matrices.

    `depth` is the shared dim.
    """

    element: torch.dtype
    outer: int
    inner: int
    rows: int
    columns: int
    depth: int
    left: Matrices
    right: Matrices
    bias: Matrices
    out: Matrices
    alpha: float = 1.0
    beta: float = 1.0

    @property
    def is_scaled(self) -> bool:
        return (self.alpha, self.beta) != (1, 1)

    @property
    def result_count(self) -> int:
        return self.outer * self.inner * self.rows * self.columns

    @property
    def runs(self) -> int:
        return max(ceil_div(self.depth, RUN), 1)

    def transposed(self) -> Product:
        """The same sums, with the operands' roles exchanged."""
        return self._replace(
            rows=self.columns,
            columns=self.rows,
            left=self.right.transposed(),
            right=self.left.transposed(),
            bias=self.bias.transposed(),
            out=self.out.transposed(),
        )


class ProductProblem(NamedTuple):
    device: torch.device
    product: Product
    misalignments: tuple[int, ...]  # By place.
    ragged: Ragged = Ragged.NONE  # If so, the offsets, at which the groups end, are at place 2.
