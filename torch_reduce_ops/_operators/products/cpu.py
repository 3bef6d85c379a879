"""Matrix products on the CPU, by csrc/cpu/products/."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cpu import cpu_kernel
from torch_reduce_ops._backends.native import mirrors

from .problem import Product, ProductProblem


@mirrors("cpu/products/params.h")
class ProductParams(NamedTuple):
    product: Product


def plan(problem: ProductProblem) -> Kernel:
    """Vectors run along the columns. Only the smaller operand is worth transposing for that."""
    product = problem.product
    wide = product if product.columns >= product.rows else product.transposed()
    return cpu_kernel(
        "tiles", "product", ProductParams(wide if wide.right.column_stride == 1 else wide.transposed())
    )
