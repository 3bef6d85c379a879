"""The problem, that is, the description of the work that every row operator hands to a backend.

A row is a set of elements that are reduced together, and a formula is the operator that is applied to each
row, such as softmax. A vector is 16 bytes of elements.

`Formula`, `Reduction` and `Rows` are packed for C++, so they must match csrc/common/rows/problem.h.
"""

from __future__ import annotations

from enum import IntEnum, auto
from typing import NamedTuple

import torch

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.operand import Operand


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
    """What becomes of cross-entropy's losses. With SUM or MEAN, `out` is a single number."""

    NONE = 0
    SUM = auto()
    MEAN = auto()


SOFTMAXES = Formula.SOFTMAX, Formula.LOG_SOFTMAX
VARIANCES = Formula.VAR, Formula.STD
CENTRED_NORMS = Formula.LAYER_NORM, Formula.GROUP_NORM  # They subtract the row's mean.
NORMS = Formula.RMS_NORM, *CENTRED_NORMS
PARAMETERS = {Formula.RMS_NORM: ("weight",), **dict.fromkeys(CENTRED_NORMS, ("weight", "bias"))}

# If the sum of squares of a float32 variance overflows, the row is divided by VARIANCE_SCALE and summed
# again. The row is instead multiplied by VARIANCE_SCALE if that sum is under TINY_SQUARES and its pivot is
# under SMALL_PIVOT in magnitude. The pivot is the number that is subtracted from a row first (formulas.py).
TINY_SQUARES, SMALL_PIVOT, VARIANCE_SCALE = 2.0**-80, 2.0**-10, 2.0**90

CUDA_MAX_INNER = (1 << 30) - 1  # The CUDA kernels hold the bytes between a column's elements in 32 bits.
_LONG_ROW_ELEMENTS, _FEW_ROWS = 1 << 18, 64

BUFFERS = (
    "input",  # In a softmax's backward pass, this is the result of the forward pass.
    "grad",  # The gradient of a result that has the input's shape.
    "row_grad",  # The gradient of a result that has one number for each row.
    "weight",
    "bias",
    "target",
    "out",
    "parameter_grads",  # The weight's gradient, followed by any bias's.
)
"""A problem's tensors, in the order in which every row kernel takes them. One that is not used is None.

All but `input` and `grad` are contiguous, and aligned to a vector.
"""


def kernel_arguments(**replacements: Operand) -> list[str | Operand]:
    """Returns the arguments of a row kernel's step: all BUFFERS, with the named ones replaced."""
    return [replacements.get(name, name) for name in BUFFERS]


class Rows(NamedTuple):
    """A formula, forward or backward, over `count` rows of `length` elements."""

    formula: Formula
    backward: bool
    element: torch.dtype  # The dtype of `input` and `grad`.
    result: torch.dtype  # The dtype of `out`.
    weight: torch.dtype  # The dtypes of a norm's two parameters.
    bias: torch.dtype
    count: int  # type: ignore[assignment]
    length: int
    input_stride: int  # In elements, from one row to the next. Both strides are 0 if `inner` is over 1.
    grad_stride: int
    eps_or_divisor: float  # A norm's eps, or what a variance divides its sum of squares by.
    ignore_index: int  # Cross-entropy ignores the rows that have this target.
    inner: int  # If over 1, the rows are the columns of contiguous (count // inner, length, inner) tensors.
    parameter_grads: int  # How many of a norm's parameters get a gradient: none, or all that it can have.
    padding: tuple[int, ...] = (0,) * 7  # Unused. The C++ header says why it is there.
    reduction: Reduction = Reduction.NONE
    # For a group norm, row i is group `i % groups`, and has `channels` channels of equal length.
    groups: int = 1
    channels: int = 1

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """The dtype in which a kernel takes each of BUFFERS."""
        wide = widened(self.element)
        dtypes = self.element, self.element, wide, self.weight, self.bias, torch.int64, self.result, wide
        return dict(zip(BUFFERS, dtypes, strict=True))

    @property
    def reads_grad(self) -> bool:
        """Whether the kernel reads `grad`. Any other backward pass reads `row_grad`."""
        return self.backward and self.formula in SOFTMAXES + NORMS

    @property
    def operands(self) -> int:
        """How many tensors of the input's size the kernel reads."""
        return 2 if self.reads_grad else 1

    @property
    def takes_max(self) -> bool:
        """Whether the formula starts with the row's maximum, and then sums `exp(x - max)`."""
        return self.formula not in VARIANCES + NORMS and not self.reads_grad

    @property
    def writes_rows(self) -> bool:
        """Whether `out` has the input's shape. Otherwise it has one number for each row."""
        return self.backward or self.formula in SOFTMAXES + NORMS

    @property
    def are_few_long_variances(self) -> bool:
        """Whether a GPU would be nearly idle with one block per row, as for a whole tensor's variance."""
        return self.formula in VARIANCES and self.length > _LONG_ROW_ELEMENTS and self.count < _FEW_ROWS

    @property
    def have_a_cuda_kernel(self) -> bool:
        """Whether csrc/cuda/rows/ takes these rows. Otherwise `triton` is preferred to `cuda`."""
        return not (
            self.element == torch.float64 or self.formula is Formula.GROUP_NORM or self.are_few_long_variances
        )


class RowsProblem(NamedTuple):
    """What a backend is asked to solve. There is at least one row, of at least one element."""

    device: torch.device
    rows: Rows
    aligned: bool  # Whether every row of every tensor consists of whole, aligned vectors.
    has_weight: bool
    has_bias: bool
