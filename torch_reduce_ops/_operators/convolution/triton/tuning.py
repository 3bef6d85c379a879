"""Numbers that change the speed of the Triton convolutions, and never a bit of a result. Tuned on sm_90."""

import math
from typing import NamedTuple

from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._core.geometry import ceil_div, round_up

from ...products.problem import Arithmetic, Product
from ...products.triton.tiles import tile_count
from ...products.triton.tuning import GENERAL_TILES, Tile

_WIDE_FLOATS = {
    arithmetic: GENERAL_TILES[arithmetic][:3] for arithmetic in (Arithmetic.FLOAT32, Arithmetic.FLOAT64)
}


def _for_each_arithmetic(*half_tiles: Tile) -> dict[Arithmetic, tuple[Tile, ...]]:
    """A step of TF32 moves as many bytes as one of 16-bit floats, and takes as long, at half the depth."""
    tf32_tiles = tuple(tile._replace(depth=tile.depth // 2, pace_ns=2 * tile.pace_ns) for tile in half_tiles)
    return _WIDE_FLOATS | {Arithmetic.HALF: half_tiles, Arithmetic.TF32: tf32_tiles}


# A tile's rows are positions, and its columns are output channels.
TILES = _for_each_arithmetic(
    Tile(128, 256, 64, 8, 4, 10, 4600),
    Tile(128, 128, 64, 8, 3, 6.9, 2000),
    Tile(128, 64, 64, 4, 3, 4.2, 1200),
    Tile(128, 64, 32, 4, 4, 5.2, 1000),
    Tile(128, 16, 32, 4, 3, 4.1, 400),
    Tile(64, 128, 64, 4, 4, 3.8, 1400),
    Tile(64, 64, 64, 4, 4, 2.5, 800),
    Tile(64, 32, 128, 4, 4, 2.0, 1000),
    Tile(64, 16, 128, 4, 5, 1.6, 1200),
)
# For a weight's gradient, the rows are the elements of a patch instead.
GRADIENT_TILES = _for_each_arithmetic(
    Tile(128, 256, 64, 8, 4, 10.6, 6000),
    Tile(128, 128, 64, 8, 5, 6.7, 4000),
    Tile(128, 64, 64, 4, 3, 4.4, 2000),
    Tile(64, 128, 64, 4, 4, 3.9, 2000),
    Tile(64, 64, 64, 4, 4, 2.7, 1200),
    Tile(64, 16, 128, 4, 4, 1.8, 1200),
)


def estimated_ns(tile: Tile, product: Product, gpu: DeviceInfo) -> float:
    """Estimates a product's time. The tiles run in waves, with one tile per multiprocessor in each wave."""
    waves = ceil_div(tile_count(product, tile), gpu.multiprocessors)
    return waves * (round_up(product.depth, tile.depth) * tile.pace_ns + tile.overhead_ns)


class DepthwiseTile(NamedTuple):
    channels: int
    columns: int  # Strips for the result, and pairs of a run and a set of taps for the weight's gradient.
    warps: int
    vector: int  # The most channels that a thread takes.
    # The rows of tiles that are worked on at the same time. By default that is all the channels. A result
    # with contiguous positions wants few, so that the tiles which share its cache lines run close together.
    band: int = 1 << 30


# By whether the channels are contiguous in the input, and in the result.
DEPTHWISE_TILES = {
    (True, True): DepthwiseTile(32, 16, 4, 4),
    (True, False): DepthwiseTile(32, 32, 4, 8, band=4),
    (False, True): DepthwiseTile(32, 16, 4, 4),
    (False, False): DepthwiseTile(2, 32, 1, 1, band=1),
}
DEPTHWISE_GRADIENT_TILE = DepthwiseTile(32, 8, 2, 4)
MOST_UNROLLED_TAPS = 11

# A copy's tile has this many elements, and between these numbers of channels.
COPY_TILE_ELEMENTS, FEWEST_COPIED_CHANNELS, MOST_COPIED_CHANNELS = 4096, 4, 64
# The fold of at most so many runs takes: the elements of a program, its warps, and the loads in flight.
FOLDS = (8, (512, 4, 4)), (math.inf, (64, 2, 32))
