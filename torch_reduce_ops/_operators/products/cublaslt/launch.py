"""Describes a `Product` to cuBLASLt.

cuBLASLt's matrices are column-major, so a row-major result is its `d` transposed. It therefore computes
`out.T = right.T @ left.T`, with `right` as its `a` and `left` as its `b`.
"""

from __future__ import annotations

import torch

from torch_reduce_ops._backends import cublaslt
from torch_reduce_ops._backends.cublaslt import Algorithm, MatmulParams
from torch_reduce_ops._core.geometry import VECTOR_BYTES
from torch_reduce_ops._core.program import Program, ProgramBuilder

from ..problem import Arithmetic, Matrices, Product

_LARGEST_SIZE = 2**31 - 1
_COMPUTE_TYPES = {
    Arithmetic.HALF: cublaslt.COMPUTE_FLOAT32,
    Arithmetic.TF32: cublaslt.COMPUTE_TF32,
    Arithmetic.FLOAT32: cublaslt.COMPUTE_FLOAT32,
    Arithmetic.FLOAT64: cublaslt.COMPUTE_FLOAT64,
}


def oriented(product: Product) -> Product:
    """Returns the product, or its transpose if that is the one whose result is row-major."""
    return product if product.out.strides.column == 1 or product.ragged else product.transposed()


def _as_column_major(matrices: Matrices, rows: int, columns: int) -> tuple[cublaslt.Matrices, bool] | None:
    """Returns the matrices' memory as cuBLASLt sees it, and whether it must transpose them.

    It sees a row-major matrix as its transpose, which is what it needs, and must transpose a column-major one
    itself. The answer is None if neither the rows nor the columns are contiguous.
    """
    strides = matrices.strides
    # A dim of one element may have any stride.
    if strides.column == 1 and (rows == 1 or strides.row >= columns):
        return cublaslt.Matrices(columns, rows, strides.row if rows > 1 else columns, strides.inner), False
    if strides.row == 1 and (columns == 1 or strides.column >= rows):
        return cublaslt.Matrices(rows, columns, strides.column if columns > 1 else rows, strides.inner), True
    return None


def _layouts(product: Product) -> list[tuple[cublaslt.Matrices, bool] | None]:
    """Returns the layouts of cuBLASLt's a, b and d."""
    return [
        _as_column_major(product.right, product.depth, product.columns),
        _as_column_major(product.left, product.rows, product.depth),
        _as_column_major(product.out, product.rows, product.columns),
    ]


def why_not(product: Product) -> str | None:
    """Returns why cuBLASLt cannot take a product that `oriented` has returned, or None if it can."""
    if product.ragged or product.is_scaled or product.outer > 1 or product.runs > 1:
        return "takes no groups, no alpha or beta, at most one batch dim, and a shared dim of up to 32768"
    bias, vector = product.bias, VECTOR_BYTES // product.element.itemsize
    if bias.tensor and (
        bias.strides.column != 1 or (bias.strides.row and product.rows > 1) or bias.strides.inner
    ):
        return "takes only a bias that is one contiguous row"
    if product.out.strides.column != 1 or None in (layouts := _layouts(product)):
        return "takes only matrices whose rows or columns are contiguous"
    sizes = [layout[0] for layout in layouts if layout]
    if any(max(*size[:3], product.inner) > _LARGEST_SIZE for size in sizes):
        return "takes only sizes below 2^31"
    is_whole_vectors = all(count % vector == 0 for size in sizes for count in (size.rows, *size[2:]))
    if not is_whole_vectors or any(
        matrices.misalignment for matrices in (product.left, product.right, product.out, bias)
    ):
        return "takes only matrices whose contiguous dim starts and ends on 16 bytes"
    return None


def _keeps_negative_zero(product: Product) -> bool:
    """Returns whether a total of -0.0 must keep its sign, as it does in a chain of fused multiply-adds.

    Many of cuBLASLt's kernels add +0.0 to a total when they have no third operand `c`. So such a product
    always gets one, which is its bias, or else a row of -0.0.
    """
    return product.arithmetic in (Arithmetic.FLOAT32, Arithmetic.FLOAT64)


def params_of(product: Product, algorithm: Algorithm) -> MatmulParams:
    """Returns the parameters of an oriented product, for which `why_not` has returned None."""
    (a, transposes_a), (b, transposes_b), (d, _) = filter(None, _layouts(product))
    return MatmulParams(
        *cublaslt.library_and_handle(product.device),
        cublaslt.DATA_TYPES[product.element],
        _COMPUTE_TYPES[product.arithmetic],
        product.inner,
        a,
        b,
        d,
        transposes_a,
        transposes_b,
        product.bias.tensor is not None and not _keeps_negative_zero(product),
        _keeps_negative_zero(product),
        algorithm.workspace_bytes,
        algorithm.words,
    )


def program_of(product: Product, algorithm: Algorithm) -> Program:
    builder = ProgramBuilder(product.device)
    bias, workspace = product.bias.tensor, None
    if algorithm.workspace_bytes:  # It comes first, since cuBLASLt asks for an alignment of 256 bytes.
        workspace = builder.temporary([algorithm.workspace_bytes], torch.uint8)
    if bias is None and _keeps_negative_zero(product):
        bias = builder.temporary([product.columns], product.element)
        builder.fill(bias, -0.0)
    launch = cublaslt.cublaslt_launch(params_of(product, algorithm), product.device)
    builder.add_step(launch, product.right.tensor, product.left.tensor, bias, product.out.tensor, workspace)
    return builder.build(f"algorithm {algorithm.settings.family} with tile {algorithm.settings.tile}")
