"""Matrix products for the `reference` backend, which defines their bits with elementwise torch operators.

The shared dim (k) is cut into *runs* of RUN_LENGTH elements. Each run is accumulated from zero, in ascending
order, with fused multiply-adds. The runs' totals are then added from left to right (docs/products.md).
"""

from __future__ import annotations

import itertools
from functools import partial, reduce

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.fused import add_products
from torch_reduce_ops._core.program import Program

from .problem import RUN_LENGTH, Matrices, Product, Ragged


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right` in float32 or float64, before it is rounded to the operands' dtype."""
    zeros = left.new_zeros((*left.shape[:-1], right.shape[-1]), dtype=widened(left.dtype))
    runs = zip(left.split(RUN_LENGTH, -1), right.split(RUN_LENGTH, -2), strict=True)
    return reduce(torch.add, [add_products(zeros, left_run, right_run) for left_run, right_run in runs])


def _run(
    product: Product, left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor, offsets: Tensor | None
) -> None:
    """Writes the product to `out`. `offsets` is None unless it is grouped, and says where each group ends."""

    def view(tensor: Tensor, matrices: Matrices, rows: int, columns: int) -> Tensor:
        return tensor.detach().as_strided((product.outer, product.inner, rows, columns), matrices.strides)

    left = view(left, product.left, product.rows, product.depth)
    right = view(right, product.right, product.depth, product.columns)
    out = view(out, product.out, product.rows, product.columns)
    if offsets is None:
        total = multiply(left, right) * product.alpha
        if bias is not None:
            total += view(bias, product.bias, product.rows, product.columns).to(total.dtype) * product.beta
        out.copy_(total)
        return
    for group, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if product.ragged is Ragged.ROWS:
            out[0, group, start:end] = multiply(left[0, group, start:end], right[0, group])
        else:
            out[0, group] = multiply(left[0, group, :, start:end], right[0, group, start:end])


def plan(product: Product) -> Program:
    name, offsets = ("one product for each group", "offsets") if product.ragged else ("formula", None)
    tensors = product.left.tensor, product.right.tensor, product.bias.tensor, "out", offsets
    return Program.of_one_step(name, partial(_run, product), *tensors)
