"""Plans a batch of dot products, or one long one, for which the general kernel would waste most of each tile.

A *run* is RUN_LENGTH elements of the shared dim, and a *chain* is one run of one dot product. `dots_kernel`
writes the total of each chain. A second launch, the *fold*, adds each dot product's totals in order.
"""

from __future__ import annotations

import torch

from torch_reduce_ops._backends.gpu import DeviceInfo, has_exact_float64_tensor_cores
from torch_reduce_ops._backends.triton.builder import TritonBuilder, pointer
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from ..problem import Product
from . import runs, tuning
from .general import common_arguments
from .run_kernels import dots_kernel
from .tiles import fitting
from .tuning import Tile


def tiles_for(product: Product, gpu: DeviceInfo) -> list[Tile]:
    """Returns one tile if every matrix of the result is 1x1 and there are several chains, and else none."""
    is_dot_products = product.rows == product.columns == 1 and not product.ragged
    if not is_dot_products or product.result_count * product.runs == 1:
        return []
    tile = tuning.DOT_PRODUCT_TILES[product.arithmetic]
    if product.element == torch.float64 and not has_exact_float64_tensor_cores(gpu.architecture):
        # A depth of 1 keeps float64 off tensor cores that may round differently from fused multiply-adds.
        tile = tile._replace(depth=1, stages=1)
    elif product.depth <= 4 * tuning.SHALLOW_DOT_DEPTH:
        tile = tile._replace(depth=tuning.SHALLOW_DOT_DEPTH, warps=1, stages=2)
    return fitting([tile], product, gpu)


def add_steps(builder: TritonBuilder, product: Product, tile: Tile) -> None:
    """Adds the two launches. Each thread block of the first one computes `tile.height` chains."""
    left, right, vector = product.left, product.right, VECTOR_BYTES // product.element.itemsize
    is_contiguous = left.strides.column == right.strides.row == 1
    batch_strides = left.strides.outer, left.strides.inner, right.strides.outer, right.strides.inner
    is_whole_vectors = all(length % vector == 0 for length in (product.depth, tile.depth, *batch_strides))
    if left.misalignment or right.misalignment or not (is_contiguous and is_whole_vectors):
        vector = 1
    totals, chains = runs.reserve_totals(builder, product), product.result_count * product.runs
    builder.launch(
        dots_kernel,
        programs=ceil_div(chains, tile.height),
        **common_arguments(product, tile, builder.gpu),
        left=pointer(left.tensor, product.element, vector * product.element.itemsize),
        right=pointer(right.tensor, product.element, vector * product.element.itemsize),
        totals=totals,
        chains=chains,
        VECTOR=vector,
        CONTIGUOUS=is_contiguous,
    )
    runs.add_fold(builder, product, totals)
