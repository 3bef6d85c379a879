"""Chooses a product's tile and orientation, from an estimate of the time that each would take."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._core.geometry import ceil_div, round_up

from ..problem import Product, Ragged
from . import tuning
from .tuning import Tile


def fitting(tiles: Sequence[Tile], product: Product, gpu: DeviceInfo) -> list[Tile]:
    """Returns the tiles that fit the GPU's registers, each with as many stages as its shared memory holds."""
    # With several runs, a program holds the total so far beside the present run's.
    accumulators_per_result = 2 if product.runs > 1 else 1
    fitted = []
    for tile in tiles:
        stage_bytes = (tile.height + tile.width) * tile.depth * product.element.itemsize
        stages = min(tile.stages, gpu.shared_bytes // stage_bytes)
        accumulators = tile.height * tile.width * accumulators_per_result
        if stages >= min(tile.stages, 2) and accumulators <= tuning.MOST_ACCUMULATORS_OF_A_WARP * tile.warps:
            fitted.append(tile if stages == tile.stages else tile._replace(stages=stages))
    return fitted


def tile_count(product: Product, tile: Tile) -> int:
    tiles_down, tiles_across = ceil_div(product.rows, tile.height), ceil_div(product.columns, tile.width)
    if product.ragged is Ragged.ROWS:  # The groups share the rows, and each may end in a partial tile.
        return (tiles_down + product.inner) * tiles_across
    return product.matrix_count * tiles_down * tiles_across


def estimated_ns(tile: Tile, product: Product, gpu: DeviceInfo) -> float:
    """Returns an estimate of when the busiest multiprocessor is done."""
    waves = ceil_div(tile_count(product, tile), gpu.multiprocessors)
    return waves * (round_up(product.depth, tile.depth) * tile.pace_ns + tile.overhead_ns)


def fastest(tiles: Sequence[Tile], product: Product, gpu: DeviceInfo) -> Tile:
    return min(tiles, key=lambda tile: estimated_ns(tile, product, gpu))


def _float32_merit(product: Product) -> tuple[bool, bool, int]:
    """Ranks the two orientations of a float32 product.

    It is fastest if the right operand's rows are contiguous, and better still whole vectors of four. If they
    are not, that operand is copied, so it should be the smaller one.
    """
    is_contiguous = product.right.strides.column == 1
    return is_contiguous, is_contiguous and product.columns % 4 == 0, product.rows


def oriented(product: Product) -> Product:
    """Returns the product or its transpose, whichever the kernels take faster."""
    if product.element == torch.float32:
        return max(product, product.transposed(), key=_float32_merit)
    # Tensor cores take many rows but few columns, so a short side is made the columns.
    has_few_rows = product.rows < min(product.columns, tuning.FEWEST_TENSOR_CORE_ROWS)
    return product.transposed() if has_few_rows else product
