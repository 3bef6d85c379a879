"""Chooses a matrix product's tile and orientation, from an estimate of the time that each would take.

A *tile* is the part of the result that one thread block computes. The two *orientations* are the product as
given and its transpose, `out.T = right.T @ left.T`, which has the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._core.geometry import ceil_div, round_up

from ..problem import Arithmetic, Product, Ragged
from . import tuning
from .tuning import Tile


def fitting(tiles: Sequence[Tile], product: Product, gpu: DeviceInfo) -> list[Tile]:
    """Returns the tiles that fit the GPU's registers, each with as many stages as its shared memory holds."""
    # A long shared dim is accumulated in several runs. The kernel then holds both the current run's total and
    # the sum of the earlier runs.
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
    """Returns how many tiles cover all the results. If the rows are cut into groups, it is an upper bound."""
    tiles_down, tiles_across = ceil_div(product.rows, tile.height), ceil_div(product.columns, tile.width)
    if product.ragged is Ragged.ROWS:  # The groups share the rows, and each may end in a partial tile.
        return (tiles_down + product.inner) * tiles_across
    return product.matrix_count * tiles_down * tiles_across


def estimated_ns(tile: Tile, product: Product, gpu: DeviceInfo) -> float:
    """Estimates the product's time. The tiles run in waves, with one tile per multiprocessor in each wave."""
    tiles = tile_count(product, tile)
    waves = ceil_div(tiles, gpu.multiprocessors)
    fewest_waves = tuning.FEWEST_FLOAT32_WAVES if product.arithmetic is Arithmetic.FLOAT32 else 1
    loop_ns = max(waves, fewest_waves) * round_up(product.depth, tile.depth) * tile.pace_ns
    if min(product.rows, product.columns) <= tuning.LONGEST_STREAMING_SIDE:
        rows_of_a_tile = min(tile.height, product.rows) + min(tile.width, product.columns)
        fetched_bytes = tiles * rows_of_a_tile * product.depth * product.element.itemsize
        loop_ns = max(loop_ns, fetched_bytes / tuning.STREAMED_BYTES_PER_NS)
    return loop_ns + waves * tile.overhead_ns


def fastest(tiles: Sequence[Tile], product: Product, gpu: DeviceInfo) -> Tile:
    return min(tiles, key=lambda tile: estimated_ns(tile, product, gpu))


def _float32_merit(product: Product) -> tuple[bool, bool, int]:
    """Returns a sort key that is greater for the faster orientation of a float32 product.

    The first criterion is that the right operand's rows are contiguous, and the second that they are also
    whole vectors of four. The last prefers more rows. That makes the right operand the smaller one, which
    matters because it may be copied if its rows are not contiguous.
    """
    is_contiguous = product.right.strides.column == 1
    return is_contiguous, is_contiguous and product.columns % 4 == 0, product.rows


def oriented(product: Product) -> Product:
    """Returns the product or its transpose, whichever the kernels take faster."""
    if product.arithmetic is Arithmetic.FLOAT32:
        return max(product, product.transposed(), key=_float32_merit)
    # A tensor core instruction needs many rows but only a few columns, so a short side becomes the columns.
    has_few_rows = product.rows < min(product.columns, tuning.FEWEST_ROWS_WITHOUT_TRANSPOSING)
    return product.transposed() if has_few_rows else product
