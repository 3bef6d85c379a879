"""Plans a matrix product with few results and a long shared dim, by computing its runs in parallel.

A *run* is RUN_LENGTH elements of the shared dim. Every kernel accumulates each run from zero, so giving each
to a thread block of its own changes no bit. The general kernel writes the runs' totals to a temporary. A
second launch, the *fold*, adds them from left to right.
"""

from __future__ import annotations

from torch_reduce_ops._backends.gpu import WARP, DeviceInfo
from torch_reduce_ops._backends.triton.builder import TensorArgument, TritonBuilder, pointer
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from ..problem import RUN_LENGTH, Product
from . import general, tuning
from .run_kernels import fold_kernel
from .tuning import Tile

_FOLD_TILE = Tile(height=1, width=WARP, depth=1, warps=1, stages=3)  # One result for each thread of a warp.


def as_batch(product: Product) -> Product:
    """Returns a batch with one product per run. It is never computed, and only serves to choose a tile."""
    return product._replace(outer=product.outer * product.runs, depth=RUN_LENGTH)


def tiles_for(product: Product, gpu: DeviceInfo) -> list[Tile]:
    """Returns no tiles if the product is grouped, has one run, or has totals that outgrow its operands."""
    totals_bytes = product.rows * product.columns * product.runs * widened(product.element).itemsize
    operand_bytes = (product.rows + product.columns) * product.depth * product.element.itemsize
    if product.ragged or product.runs == 1 or totals_bytes > operand_bytes:
        return []
    return general.tiles_for(as_batch(product), gpu)


def reserve_totals(builder: TritonBuilder, product: Product) -> TensorArgument:
    """Returns a temporary for the unrounded total of every run."""
    shape = product.matrix_count, product.runs, product.rows, product.columns
    totals = builder.temporary(shape, widened(product.element))
    return pointer(totals, totals.dtype, VECTOR_BYTES)


def add_fold(builder: TritonBuilder, product: Product, totals: TensorArgument) -> None:
    """Adds the launch that makes the product's result from the totals of its runs."""
    builder.launch(
        fold_kernel,
        programs=ceil_div(product.result_count, _FOLD_TILE.width),
        **general.common_arguments(product, _FOLD_TILE, builder.gpu),
        totals=totals,
        out=pointer(product.out.tensor, product.element),
        results=product.result_count,
        LOADS=1 if product.runs == 1 else tuning.FOLD_LOADS,
        HAS_BIAS=product.bias.tensor is not None,
    )


def add_steps(builder: TritonBuilder, product: Product, tile: Tile) -> None:
    totals = reserve_totals(builder, product)
    general.add_steps(builder, product, tile, totals)
    add_fold(builder, product, totals)
