"""Matrix products in elementwise torch operators."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.fused import add_products

from .problem import RUN, Matrices, ProductProblem


def plan(problem: ProductProblem) -> Kernel:
    p = problem.product

    def run(*tensors: Tensor) -> None:
        def view(matrices: Matrices, rows: int, columns: int) -> Tensor:
            return (
                tensors[matrices.place].detach().as_strided((p.outer, p.inner, rows, columns), matrices[1:])
            )

        left, right = view(p.left, p.rows, p.depth), view(p.right, p.depth, p.columns)
        out = view(p.out, p.rows, p.columns)
        zeros = out.new_zeros(out.shape, dtype=widened(p.element))
        terms = [
            add_products(zeros, *run) for run in zip(left.split(RUN, -1), right.split(RUN, -2), strict=True)
        ]
        total = functools.reduce(torch.add, terms) * p.alpha
        if p.bias.place >= 0:
            total += view(p.bias, p.rows, p.columns).to(total.dtype) * p.beta
        out.copy_(total)

    return Kernel("formula", run)
