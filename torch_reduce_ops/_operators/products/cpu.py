"""Plans matrix products for the `cpu` backend, whose kernels are in csrc/cpu/products/."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.program import Program

from .problem import Product, Ragged, Strides

# A matrix product of at most this many multiply-adds is computed by plain scalar loops. They take as long as
# the tiled kernel needs to set up one tile.
_MOST_TINY_MULTIPLY_ADDS = 200


@mirrors("cpu/products/params.h")
class ProductParams(NamedTuple):
    """The C++ kernels' parameters: the fields of `Product`, with only the strides of each tensor."""

    element: torch.dtype
    outer: int
    inner: int
    rows: int
    columns: int
    depth: int
    left: Strides
    right: Strides
    bias: Strides
    out: Strides
    alpha: float
    beta: float
    ragged: Ragged


def plan(product: Product) -> Program:
    """Chooses a kernel. `name` is what `explain` reports, and `launcher` names the C++ entry point."""
    if product.ragged:  # A grouped product, whose groups differ in size.
        name, launcher = "one product for each group", "grouped_product"
    elif product.rows * product.columns * product.depth <= _MOST_TINY_MULTIPLY_ADDS:
        name, launcher = "tiny matrices", "tiny_products"
    elif product.rows == product.columns == 1:
        name, launcher = "dot products", "dot_products"
    else:
        name, launcher = "tiles", "tiled_product"
    operands = product.left, product.right, product.bias, product.out
    sizes = product.outer, product.inner, product.rows, product.columns, product.depth
    strides = [matrices.strides for matrices in operands]
    params = ProductParams._make(
        [product.element, *sizes, *strides, product.alpha, product.beta, product.ragged]
    )
    tensors, offsets = [matrices.tensor for matrices in operands], "offsets" if product.ragged else None
    return Program.of_one_step(name, cpu_launch(launcher, params), *tensors, offsets)
