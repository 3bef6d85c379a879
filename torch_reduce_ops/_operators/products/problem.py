"""`Product`, the problem that every backend is handed: a batch of matrix products.

A backend's program names its buffers "left", "right", "bias" and "out". A grouped product has "offsets" too.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch

from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.operand import Operand

RUN_LENGTH = 32768
"""The shared dim is accumulated in runs of this length, whose totals are added from left to right."""


class Ragged(IntEnum):
    """The dim that a grouped product's offsets cut. Group g is matrix g of the inner batch dim."""

    NONE = 0
    ROWS = 1
    DEPTH = 2


class Strides(NamedTuple):
    """The strides of a batch of matrices, in elements. `outer` and `inner` are the batch's two dims."""

    outer: int = 0
    inner: int = 0
    row: int = 0
    column: int = 0


class Matrices(NamedTuple):
    """Where one operand of a product lies, or its result."""

    tensor: str | Operand | None  # A buffer's name, a temporary, or None for an absent bias.
    strides: Strides = Strides()
    misalignment: int = 0  # The address modulo VECTOR_BYTES.

    def transposed(self) -> Matrices:
        outer, inner, row, column = self.strides
        return Matrices(self.tensor, Strides(outer, inner, column, row), self.misalignment)


class Product(NamedTuple):
    """`out = (left @ right) * alpha + bias * beta`, for each of `outer * inner` matrices.

    `left` is `rows` by `depth`, and `right` is `depth` by `columns`. So `depth` is the shared dim.
    """

    device: torch.device
    element: torch.dtype
    outer: int
    inner: int
    rows: int
    columns: int
    depth: int
    left: Matrices
    right: Matrices
    out: Matrices
    bias: Matrices = Matrices(None)
    alpha: float = 1.0
    beta: float = 1.0
    ragged: Ragged = Ragged.NONE

    @property
    def is_scaled(self) -> bool:
        return (self.alpha, self.beta) != (1, 1)

    @property
    def matrix_count(self) -> int:
        return self.outer * self.inner

    @property
    def result_count(self) -> int:
        return self.matrix_count * self.rows * self.columns

    @property
    def runs(self) -> int:
        return max(ceil_div(self.depth, RUN_LENGTH), 1)

    @property
    def ragged_length(self) -> int:
        """The size of the dim that a grouped product's offsets cut."""
        return self.rows if self.ragged is Ragged.ROWS else self.depth

    def transposed(self) -> Product:
        """Returns `out.T = right.T @ left.T`, which computes the same sums into the same memory."""
        return self._replace(
            rows=self.columns,
            columns=self.rows,
            left=self.right.transposed(),
            right=self.left.transposed(),
            bias=self.bias.transposed(),
            out=self.out.transposed(),
        )
