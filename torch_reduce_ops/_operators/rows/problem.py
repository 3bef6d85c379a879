"""A row operator as its kernels see it. The twins of csrc/common/rows/problem.h."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple

import torch


class Formula(IntEnum):
    SOFTMAX = 0
    LOG_SOFTMAX = auto()
    LOGSUMEXP = auto()
    CROSS_ENTROPY = auto()
    VAR = auto()
    STD = auto()
    RMS_NORM = auto()
    LAYER_NORM = auto()
    GROUP_NORM = auto()  # A layer norm whose parameters have one number for each channel of a row.


class Reduction(IntEnum):
    """Of cross-entropy's losses. With one, `out` is a single number."""

    NONE = 0
    SUM = auto()
    MEAN = auto()


SOFTMAXES = Formula.SOFTMAX, Formula.LOG_SOFTMAX
VARIANCES = Formula.VAR, Formula.STD
CENTRED_NORMS = Formula.LAYER_NORM, Formula.GROUP_NORM
NORMS = Formula.RMS_NORM, *CENTRED_NORMS
PARAMETERS = {Formula.RMS_NORM: 1, Formula.LAYER_NORM: 2, Formula.GROUP_NORM: 2}

# A float32 variance whose sum of squares overflows, or is under TINY_SQUARES with a pivot under
# SMALL_PIVOT, is computed again on the row divided, or multiplied, by VARIANCE_SCALE.
TINY_SQUARES, SMALL_PIVOT, VARIANCE_SCALE = 2.0**-80, 2.0**-10, 2.0**90

_LONG_ROW, _FEW_ROWS = 1 << 18, 64


class Places(NamedTuple):
    """Where each tensor is among a kernel's arguments, or -1. All but `input` and `grad` are dense."""

    input: int = -1  # For a softmax's backward, its result.
    grad: int = -1
    row_grad: int = -1
    weight: int = -1
    bias: int = -1
    target: int = -1
    out: int = -1
    parameter_grads: int = -1  # The weight's and then any bias's, in a row each.

    def find(self, tensors: Sequence[Any]) -> list[Any]:
        return [None if place < 0 else tensors[place] for place in self]


class Rows(NamedTuple):
    formula: Formula
    backward: bool
    element: torch.dtype
    result: torch.dtype
    weight: torch.dtype
    bias: torch.dtype
    count: int  # type: ignore[assignment]
    length: int
    input_stride: int
    grad_stride: int
    constant: float  # A norm's eps, or a variance's divisor.
    ignore_index: int
    inner: int  # If over 1, the rows are the columns of dense (count // inner, length, inner) tensors.
    places: Places
    reduction: Reduction
    # For a group norm: row i is group `i % groups`, and is `channels` equal runs of elements.
    groups: int = 1
    channels: int = 1

    @property
    def parameter_grads(self) -> int:
        """How many are wanted."""
        return PARAMETERS[self.formula] if self.places.parameter_grads >= 0 else 0

    @property
    def operands(self) -> int:
        """How many tensors of the input's size are read."""
        return 1 + (self.places.grad >= 0)

    @property
    def takes_max(self) -> bool:
        return self.formula not in VARIANCES + NORMS and self.places.grad < 0

    @property
    def are_few_long_variances(self) -> bool:
        """Such as a whole tensor's. A kernel that gives each row to one block would leave a GPU idle."""
        return self.formula in VARIANCES and self.length > _LONG_ROW and self.count < _FEW_ROWS

    @property
    def one_result_each(self) -> bool:
        return not self.backward and self.formula not in SOFTMAXES + NORMS


class RowsProblem(NamedTuple):
    """At least one row, of at least one element."""

    device: torch.device
    rows: Rows
    aligned: bool  # Whether every row of every tensor is whole, aligned vectors.
