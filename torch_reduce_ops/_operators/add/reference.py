"""The definition of `add`."""

from __future__ import annotations

from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.reference import view_as

from .problem import AddProblem


def plan(problem: AddProblem) -> Kernel:
    g = problem.geometry

    def run(*tensors: Tensor) -> None:
        left, right, out = (
            view_as(each, problem.dtype, g.sizes, strides)
            for each, strides in zip(tensors, g.strides, strict=True)
        )
        out.copy_(left + right)

    return Kernel("strided", run)
