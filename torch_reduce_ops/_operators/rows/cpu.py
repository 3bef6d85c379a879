"""The row operators on the CPU, by csrc/cpu/rows/."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cpu import cpu_kernel
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.dtypes import dtype_name, widened

from .problem import NORMS, VARIANCES, Formula, Rows, RowsProblem
from .subtrees import summing_samples

_VECTOR_BLOCK = 32  # The elements of one row that the other kernel takes at a time.


@mirrors("cpu/rows/params.h")
class RowsParams(NamedTuple):
    rows: Rows


def plan(problem: RowsProblem) -> Kernel:
    rows, params = problem.rows, RowsParams(problem.rows)
    if (
        rows.element != torch.float64
        and rows.formula not in NORMS + VARIANCES
        and rows.length < _VECTOR_BLOCK
    ):
        return cpu_kernel("fused (a row to each lane)", "short_rows", params)
    kernel = cpu_kernel("fused", f"rows_{dtype_name(widened(rows.element))}", params)
    sums_channels = rows.parameter_grads and rows.formula is Formula.GROUP_NORM
    return summing_samples("cpu", kernel, rows) if sums_channels else kernel
