"""Matrix products on the CPU, by csrc/cpu/products/."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cpu import cpu_kernel
from torch_reduce_ops._backends.native import mirrors

from .problem import Product, ProductProblem

_MOST_TINY_PRODUCTS = 200  # So many multiply-adds, one at a time, take as long as setting up a tile.


@mirrors("cpu/products/params.h")
class ProductParams(NamedTuple):
    product: Product


def plan(problem: ProductProblem) -> Kernel:
    product = problem.product
    if product.rows * product.columns * product.depth <= _MOST_TINY_PRODUCTS:
        return cpu_kernel("tiny matrices", "tiny_products", ProductParams(product))
    if product.rows == product.columns == 1:
        return cpu_kernel("dot products", "dot_products", ProductParams(product))
    # Vectors run along the columns. Only the smaller operand is worth transposing for that.
    wide = product if product.columns >= product.rows else product.transposed()
    return cpu_kernel(
        "tiles", "product", ProductParams(wide if wide.right.column_stride == 1 else wide.transposed())
    )
