"""Reduces a matrix product of any rank to a `Product` (problem.py), which has exactly two batch dims.

It works on Operands, which are tensors' layouts without their data. Where the batch dims cannot be merged
into two, it adds steps that copy the tensors. `planner.solve` hands the `Product` to a backend.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch_reduce_ops._core.geometry import collapse
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.planner import Planner

from .problem import Matrices, Product, Strides
from .tf32 import rounds_to_tf32


class _Dim(NamedTuple):
    """The size of one of the result's dims, and the stride of the same dim in each tensor."""

    size: int
    left: int = 0
    right: int = 0
    bias: int = 0
    out: int = 0


def _unsqueeze(operand: Operand, dim: int) -> Operand:
    """Returns the operand with a new dim of one element. `dim` is negative."""
    shape, strides = list(operand.shape), list(operand.strides)
    shape.insert(len(shape) + 1 + dim, 1)
    strides.insert(len(strides) + 1 + dim, 0)
    return operand.as_strided(shape, strides)


def _as_product(left: Operand, right: Operand, bias: Operand | None, out: Operand) -> Product | None:
    """Returns the product of tensors with equal batch dims, or None if those do not merge into two."""
    bias_strides = bias.strides if bias else [0] * len(out.shape)
    *batch, rows, columns = map(_Dim, out.shape, left.strides, right.strides, bias_strides, out.strides)
    batch = [_Dim(*dim) for dim in collapse(batch)]
    # If the last batch dim shares one right matrix, try to merge that dim into the rows. For contiguous
    # tensors, (8, 100, k) @ (k, n) then becomes the single product (800, k) @ (k, n).
    if batch and batch[-1].right == 0:
        merged = collapse([batch[-1], rows._replace(right=0)])
        if len(merged) == 1:
            batch, rows = batch[:-1], _Dim(*merged[0])._replace(right=rows.right)
    if len(batch) > 2:
        return None
    outer, inner = [_Dim(1)] * (2 - len(batch)) + batch
    matrices: dict[str, Any] = {}
    for name, tensor in {"left": left, "right": right, "bias": bias, "out": out}.items():
        if tensor:
            strides = Strides(*[getattr(dim, name) for dim in (outer, inner, rows, columns)])
            matrices[name] = Matrices(name, strides, tensor.misalignment)
    sizes = outer.size, inner.size, rows.size, columns.size, left.shape[-1]
    return Product(out.device, out.dtype, *sizes, **matrices)


def _scaled(product: Product, alpha: float, beta: float) -> Product:
    """Sets `alpha` and `beta`. As in torch, a term scaled by zero is not read, so its NaNs are ignored."""
    if alpha == 0:
        product = product._replace(depth=0)
    if beta == 0:
        product, beta = product._replace(bias=product.bias._replace(tensor=None)), 1
    return product._replace(alpha=float(alpha), beta=float(beta))


def plan_product(
    planner: Planner,
    left: Operand,
    right: Operand,
    bias: Operand | None,
    out: Operand,
    alpha: float = 1,
    beta: float = 1,
    tf32: bool = False,
) -> None:
    """Adds the steps of `out = (left @ right) * alpha + bias * beta`, with the shapes that `matmul` takes."""
    if math.prod(out.shape) == 0:
        return
    bias = bias and bias.expand(out.shape)
    # A vector is a matrix of one column on the right, and of one row on the left.
    if len(right.shape) == 1:
        right, bias, out = _unsqueeze(right, -1), bias and _unsqueeze(bias, -1), _unsqueeze(out, -1)
    if len(left.shape) == 1:
        left, bias, out = _unsqueeze(left, -2), bias and _unsqueeze(bias, -2), _unsqueeze(out, -2)
    left, right = (factor.expand((*out.shape[:-2], *factor.shape[-2:])) for factor in (left, right))

    product = _as_product(left, right, bias, out)
    if product:
        product = product._replace(tf32=tf32 and rounds_to_tf32(product.element, product.depth))
        planner.solve(_scaled(product, alpha, beta), left=left, right=right, bias=bias, out=out)
        return
    # The batch dims of contiguous copies always merge.
    left, right, bias = planner.copy_of(left), planner.copy_of(right), bias and planner.copy_of(bias)
    contiguous_out = planner.temporary(out.shape, out.dtype)
    plan_product(planner, left, right, bias, contiguous_out, alpha, beta, tf32)
    planner.copy(out, contiguous_out)
