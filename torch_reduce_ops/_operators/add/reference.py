"""`add` on the `reference` backend: torch's own addition, which defines the result."""

from __future__ import annotations

from torch import Tensor

from torch_reduce_ops._backends.reference import view_as
from torch_reduce_ops._core.program import Program

from .problem import AddProblem


def plan(problem: AddProblem) -> Program:
    dtype, (sizes, left_strides, right_strides, out_strides) = problem.dtype, problem.geometry

    def add(left: Tensor, right: Tensor, out: Tensor) -> None:
        total = view_as(left, dtype, sizes, left_strides) + view_as(right, dtype, sizes, right_strides)
        view_as(out, dtype, sizes, out_strides).copy_(total)

    return Program.of_one_step("strided", add, "left", "right", "out")
