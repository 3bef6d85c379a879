"""Chooses a product's tile, by rule."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._backends.triton import tuning
from torch_reduce_ops._backends.triton.tuning import Tile
from torch_reduce_ops._core.geometry import ceil_div

from ..problem import RUN, Product, Ragged


def fitting(tiles: Sequence[Tile], product: Product, gpu: DeviceInfo) -> list[Tile]:
    """With the stages that shared memory holds. Several runs take twice the registers."""
    found = []
    for tile in tiles:
        stage_bytes = (tile.height + tile.width) * tile.depth * product.element.itemsize
        stages = min(tile.stages, gpu.shared_bytes // stage_bytes)
        sums = tile.height * tile.width * (1 + (product.depth > RUN))
        if stages >= min(tile.stages, 2) and sums <= tuning.MOST_SUMS_OF_A_WARP * tile.warps:
            found.append(tile if stages == tile.stages else tile._replace(stages=stages))
    return found


def tile_count(product: Product, tile: Tile, ragged: Ragged = Ragged.NONE) -> int:
    down, across = ceil_div(product.rows, tile.height), ceil_div(product.columns, tile.width)
    return (down + product.inner if ragged is Ragged.ROWS else product.outer * product.inner * down) * across


def nanoseconds(tile: Tile, product: Product, gpu: DeviceInfo, ragged: Ragged = Ragged.NONE) -> float:
    """An estimate of when the busiest multiprocessor is done."""
    waves = ceil_div(tile_count(product, tile, ragged), gpu.multiprocessors)
    return waves * (ceil_div(product.depth, tile.depth) * tile.depth * tile.pace + tile.overhead)


def fastest(tiles: Sequence[Tile], product: Product, gpu: DeviceInfo, ragged: Ragged = Ragged.NONE) -> Tile:
    return min(tiles, key=lambda tile: nanoseconds(tile, product, gpu, ragged))


def oriented(p: Product) -> Product:
    """Tensor cores take many rows but few columns, so a short side is made the columns.

    float32 is fastest if the right operand's rows are contiguous and whole vectors, and else the smaller
    one is copied.
    """
    if p.element == torch.float32:
        is_fast, would_be = p.right.column_stride == 1, p.left.row_stride == 1
        as_given = is_fast, is_fast and p.columns % 4 == 0, p.rows
        return p.transposed() if (would_be, would_be and p.rows % 4 == 0, p.columns) > as_given else p
    return p.transposed() if p.rows < min(p.columns, tuning.FEW_PRODUCT_ROWS) else p
