"""`Product`, which describes a batch of matrix products to a backend, by its sizes and strides alone.

The backend answers with a program, which is a list of kernel launches over named buffers. The buffers are
"left", "right", "bias" and "out". A *grouped* product (grouped.py) cuts one dim into groups of different
sizes, and has the buffer "offsets" too, which says where each group ends.
"""

from __future__ import annotations

from enum import Enum, IntEnum
from typing import NamedTuple

import torch

from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.operand import Operand

RUN_LENGTH = 32768
"""The shared dim (k) is cut into *runs* of this length. Each is accumulated from zero, and their totals are
then added from left to right. Changing this number would change the bits of long products."""


class Ragged(IntEnum):
    """The dim that a grouped product's offsets cut into groups, or NONE for any other product.

    The groups are the inner batch dim, so `Product.inner` is their number.
    """

    NONE = 0
    ROWS = 1  # Each group of `left`'s rows has its own `right`, as each expert's tokens have its weights.
    DEPTH = 2  # Each group of the shared dim gives its own `out`, as in the gradients of those weights.


class Arithmetic(Enum):
    """How products are added. The first two use the tensor cores' own rounding, which is not documented."""

    HALF = "16-bit"
    TF32 = "TF32"
    FLOAT32 = "float32"
    FLOAT64 = "float64"


_ARITHMETIC_OF_SIZE = {2: Arithmetic.HALF, 4: Arithmetic.FLOAT32, 8: Arithmetic.FLOAT64}


class Strides(NamedTuple):
    """The strides of a batch of matrices, in elements. `outer` and `inner` are the batch's two dims."""

    outer: int = 0
    inner: int = 0
    row: int = 0
    column: int = 0


class Matrices(NamedTuple):
    """The buffer and the layout of one of a product's operands, or of its result."""

    # A buffer's name, or None for an absent bias. A temporary is given as an Operand (`_core/operand.py`),
    # which describes a tensor's layout and its place in a buffer, and holds no data.
    tensor: str | Operand | None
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
    element: torch.dtype  # The dtype of `left`, `right`, `bias` and `out`.
    outer: int  # `outer` and `inner` are the sizes of the two batch dims.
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
    tf32: bool = False  # Whether float32 operands are rounded to TF32, for the tensor cores (tf32.py).

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic.TF32 if self.tf32 else _ARITHMETIC_OF_SIZE[self.element.itemsize]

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
        """The number of runs in the shared dim. An empty dim counts as one run."""
        return max(ceil_div(self.depth, RUN_LENGTH), 1)

    @property
    def ragged_length(self) -> int:
        """The size of the dim that a grouped product's offsets cut."""
        return self.rows if self.ragged is Ragged.ROWS else self.depth

    def transposed(self) -> Product:
        """Returns `out.T = right.T @ left.T`, which computes the same sums into the same memory.

        `ragged` is kept as it is. So with Ragged.ROWS the result is another product, whose offsets cut what
        were the columns. grouped.py uses that to cut columns.
        """
        return self._replace(
            rows=self.columns,
            columns=self.rows,
            left=self.right.transposed(),
            right=self.left.transposed(),
            bias=self.bias.transposed(),
            out=self.out.transposed(),
        )
