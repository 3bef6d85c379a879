"""Plans the kernel whose operands are fetched by TMA, the copy engine of sm_90 (tma_kernel.py).

It takes a single matrix product with no `alpha` or `beta`, and is faster than the general kernel wherever it
can run. ALONG_COLUMNS marks a matrix whose column stride is 1, and ALONG_ROWS one whose row stride is.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.gpu import DeviceInfo, uses_tma
from torch_reduce_ops._backends.triton.builder import TensorArgument, TritonBuilder, pointer
from torch_reduce_ops._backends.triton.launch import Layout, Tiled, tma_layout
from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..problem import Matrices, Product
from . import copies, tuning
from .general import ALONG_COLUMNS, ALONG_ROWS, common_arguments
from .tiles import fitting, tile_count
from .tma_kernel import tma_kernel
from .tuning import Tile

_LONGEST_DIM = 1 << 30  # The kernel counts in 32 bits.


class _TmaView(NamedTuple):
    """A matrix as TMA sees it, with the contiguous dim last. With ALONG_ROWS that is the transpose."""

    matrices: Matrices
    contiguous_dim: int  # ALONG_ROWS or ALONG_COLUMNS.
    layout: Layout  # The shape and the strides of TMA's descriptor.


def _direct_view(product: Product, matrices: Matrices, rows: int, columns: int) -> _TmaView | None:
    """Returns TMA's view of a matrix of this size, or None if TMA cannot access the matrix without a copy."""
    if matrices.misalignment:
        return None
    row_stride, column_stride = matrices.strides.row, matrices.strides.column
    as_given = tma_layout((rows, columns), (row_stride, column_stride), product.element)
    if columns == 1 or not as_given:  # A single column is best moved as one row.
        transposed = tma_layout((columns, rows), (column_stride, row_stride), product.element)
        if transposed:
            return _TmaView(matrices, ALONG_ROWS, transposed)
    return _TmaView(matrices, ALONG_COLUMNS, as_given) if as_given else None


def _view_or_copy(
    builder: TritonBuilder, product: Product, matrices: Matrices, rows: int, columns: int
) -> _TmaView:
    """Returns TMA's view of an operand, or else of an aligned copy whose dims lie in the same order."""
    if view := _direct_view(product, matrices, rows, columns):
        return view
    contiguous_dim = ALONG_COLUMNS
    if columns == 1 or (rows > 1 and matrices.strides.row < matrices.strides.column):
        contiguous_dim, matrices, rows, columns = ALONG_ROWS, matrices.transposed(), columns, rows
    copy = copies.add_copy(builder, product, matrices, rows, columns)
    return _TmaView(copy, contiguous_dim, ([rows, columns], [copy.strides.row, 1]))


def _result_view(product: Product) -> _TmaView | None:
    """Returns the result's view, or None if it needs plain stores. TMA stores only multiples of 16 bytes."""
    view = _direct_view(product, product.out, product.rows, product.columns)
    if not view or product.element not in HALVES:
        return None
    length = product.columns if view.contiguous_dim == ALONG_COLUMNS else product.rows
    return view if length * product.element.itemsize % VECTOR_BYTES == 0 else None


def tiles_for(product: Product, gpu: DeviceInfo) -> list[Tile]:
    """Returns the tiles that suit the product, or none if this kernel cannot take it or would be slower."""
    rows, columns, depth = product.rows, product.columns, product.depth
    is_plain = product.matrix_count == 1 and not product.ragged and not product.is_scaled
    if not (uses_tma(gpu.architecture) and is_plain and depth) or max(rows, columns, depth) >= _LONGEST_DIM:
        return []
    tiles = fitting(tuning.TMA_TILES.get(product.arithmetic, ()), product, gpu)
    left = _direct_view(product, product.left, rows, depth)
    right = _direct_view(product, product.right, depth, columns)
    # The tiles of TF32 and of float32 are small, and are slower than the general kernel's if they are many.
    most_tiles = tuning.MOST_WAVES_OF_SMALL_TILES * gpu.multiprocessors
    few_tiles = [tile for tile in tiles if tile_count(product, tile) <= most_tiles]

    if product.tf32:
        return few_tiles if left and right else []
    if product.element not in HALVES:  # Both operands must be contiguous along the shared dim.
        if not (left and right) or left.contiguous_dim != ALONG_COLUMNS or right.contiguous_dim != ALONG_ROWS:
            return []
        if columns >= tuning.FEWEST_COLUMNS_FOR_A_WIDE_TILE:
            tiles = few_tiles
        # TMA would pad a partial last step with zeros, and adding those turns a total of -0.0 into +0.0.
        return [tile for tile in tiles if depth % tile.depth == 0]

    copied_elements = (0 if left else rows * depth) + (0 if right else depth * columns)
    if copied_elements and not copies.is_worth_copying(product, copied_elements):
        return []
    if _result_view(product):
        return tiles
    is_small = rows * columns <= tuning.MOST_SINGLE_STORES
    return [tile for tile in tiles if is_small and tile.width <= tuning.WIDEST_TILE_FOR_SINGLE_STORES]


def add_steps(builder: TritonBuilder, product: Product, tile: Tile) -> None:
    """Adds the launch, after a copy of each operand that TMA cannot fetch directly."""

    def tiled(view: _TmaView, height: int, width: int, parts: int = 1) -> TensorArgument:
        """Returns the descriptor for tiles of this size, each cut into `parts` along the contiguous dim."""
        block = (height, width // parts) if view.contiguous_dim == ALONG_COLUMNS else (width, height // parts)
        return TensorArgument(view.matrices.tensor, Tiled(product.element, block), view.layout)

    left = _view_or_copy(builder, product, product.left, product.rows, product.depth)
    right = _view_or_copy(builder, product, product.right, product.depth, product.columns)
    out = _result_view(product)
    parts = 2 if tile.height * tile.width * product.element.itemsize > tuning.LARGEST_TMA_STORE_BYTES else 1
    is_persistent, tiles = tile.persistent and product.runs == 1, tile_count(product, tile)
    builder.launch(
        tma_kernel,
        programs=min(tiles, builder.gpu.multiprocessors) if is_persistent else tiles,
        **common_arguments(product, tile, builder.gpu),
        left=tiled(left, tile.height, tile.depth),
        right=tiled(right, tile.depth, tile.width),
        out=tiled(out, tile.height, tile.width, parts) if out else pointer("out", product.element),
        LEFT=left.contiguous_dim,
        RIGHT=right.contiguous_dim,
        OUT=out.contiguous_dim if out else 0,
        MANY_RUNS=product.runs > 1,
        PERSISTENT=is_persistent,
        PDL=True,
    )
