"""The row operators on the CPU, by csrc/cpu/rows/."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cpu import cpu_kernel
from torch_reduce_ops._backends.native import mirrors

from .problem import Rows, RowsProblem


@mirrors("cpu/rows/params.h")
class RowsParams(NamedTuple):
    rows: Rows


def plan(problem: RowsProblem) -> Kernel:
    return cpu_kernel("fused", "rows", RowsParams(problem.rows))
