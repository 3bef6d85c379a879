"""Numbers that change the speed of the Triton products, and never a bit of a result. Tuned on sm_90."""

import math
from typing import NamedTuple

from ..problem import Arithmetic, Ragged


class Tile(NamedTuple):
    """The part of a result that one thread block computes at a time, and how it walks the shared dim."""

    height: int
    width: int
    depth: int  # The elements of the shared dim that one step of its loop takes.
    warps: int
    stages: int  # The steps whose operands are in flight through shared memory.
    # The next two are fitted to timings. `pace_ns` is a tile's time per element of the shared dim, and
    # `overhead_ns` is its time to start and to store. A tile that is never compared with another omits both.
    pace_ns: float = 0
    overhead_ns: int = 0
    persistent: bool = False  # Whether each multiprocessor gets one block, which takes many tiles.


# The tiles that each kernel chooses among.
TMA_TILES = {
    Arithmetic.HALF: (
        Tile(128, 256, 64, 8, 4, 9.9, 2400, persistent=True),
        Tile(128, 128, 64, 4, 5, 5.4, 900, persistent=True),
        Tile(128, 128, 64, 8, 5, 5.85, 1200),
        Tile(64, 128, 128, 4, 4, 3.15, 1900),
        Tile(64, 64, 128, 4, 6, 2.2, 1450),
        Tile(64, 32, 256, 4, 4, 1.7, 1100),
        Tile(64, 16, 256, 4, 5, 1.4, 900),
    ),
    Arithmetic.TF32: (
        Tile(32, 32, 128, 4, 4, 3.8, 400),
        Tile(32, 16, 128, 2, 5, 3.3, 400),
        Tile(16, 16, 256, 2, 4, 3, 400),
    ),
    Arithmetic.FLOAT32: (Tile(32, 1, 128, 1, 4, 4.4, 500),),
}
GENERAL_TILES = {
    Arithmetic.HALF: (
        Tile(128, 256, 64, 8, 3, 10.9, 3300),
        Tile(128, 128, 64, 4, 3, 6.1, 1350),
        Tile(64, 128, 64, 4, 4, 4.2, 900),
        Tile(64, 64, 64, 4, 4, 3.6, 300),
        Tile(64, 32, 128, 4, 6, 2.4, 400),
        Tile(64, 16, 128, 4, 5, 1.8, 300),
        Tile(16, 16, 256, 2, 6, 1.4, 500),
        Tile(16, 16, 16, 1, 2, 5, 80),
    ),
    Arithmetic.TF32: (
        Tile(128, 64, 32, 4, 3, 19, 1100),
        Tile(32, 32, 64, 4, 4, 6, 400),
        Tile(16, 16, 128, 2, 4, 3, 400),
    ),
    Arithmetic.FLOAT32: (
        Tile(64, 64, 16, 4, 4, 29, 1000),
        Tile(32, 32, 32, 4, 4, 10, 500),
        Tile(16, 16, 64, 4, 4, 4.8, 500),
        Tile(16, 16, 16, 1, 2, 12, 80),
    ),
    Arithmetic.FLOAT64: (
        Tile(64, 64, 16, 4, 4, 24, 1500),
        Tile(32, 32, 32, 4, 4, 9, 700),
        Tile(16, 16, 32, 2, 4, 6, 300),
    ),
}
DOT_PRODUCT_TILES = {
    Arithmetic.HALF: Tile(16, 16, 256, 2, 5),
    Arithmetic.TF32: Tile(16, 16, 128, 2, 4),
    Arithmetic.FLOAT32: Tile(4, 4, 256, 1, 4),
    Arithmetic.FLOAT64: Tile(16, 16, 64, 2, 5),
}
# The tiles of a 16-bit grouped product, as pairs (limit, tile). A product takes the first tile whose limit is
# at least the average size of its groups.
GROUPED_TILES = {
    Ragged.ROWS: ((64, Tile(64, 128, 64, 4, 4)), (math.inf, Tile(128, 256, 64, 8, 4))),
    Ragged.DEPTH: ((32, Tile(64, 128, 16, 4, 2)), (math.inf, Tile(128, 128, 64, 4, 3))),
}
# Short dot products take steps of this depth, since a deep tile would be mostly zeros.
SHALLOW_DOT_DEPTH = 32
# Every 16-bit or TF32 product takes this tile on a GPU whose tensor cores give different bits with different
# tiles. So it is also the tile that cuBLASLt's algorithms are compared with.
FIXED_TILE = Tile(64, 64, 32, 4, 3)
# A product with a shared dim of 1 takes this tile if it has at most this many results.
OUTER_PRODUCT_TILE, MOST_RESULTS_OF_A_SMALL_OUTER_PRODUCT = Tile(16, 16, 16, 1, 2, 12, 80), 1 << 17
# float64 takes this tile on a GPU whose tensor cores may round differently from fused multiply-adds.
ONE_DEEP_TILE = Tile(64, 64, 1, 4, 1, 200, 0)

# One float32 tile cannot keep a multiprocessor busy, so a single wave takes as long as this many.
FEWEST_FLOAT32_WAVES = 1.4
# A product with a side this short streams its large operand from memory. Its tiles then fetch no more than
# this many bytes in a nanosecond, all together.
LONGEST_STREAMING_SIDE, STREAMED_BYTES_PER_NS = 128, 7000
# Tiles are numbered column by column, within bands of this many rows of tiles. The tiles that run at the same
# time (a wave) then cover a roughly square part of the result, and share their operands in the cache.
BAND_TILES = 8
# Hopper's tensor cores take rows 64 at a time, but columns only 8 at a time. So a product with fewer rows
# than this is transposed, which wastes less of its tiles.
FEWEST_ROWS_WITHOUT_TRANSPOSING = 128
# A warp's accumulators may fill half of its registers.
MOST_ACCUMULATORS_OF_A_WARP = 4096
# Where vector loads are impossible, a warp may load this many elements one by one in a step. With more, its
# registers spill, and the product takes up to 20 times as long.
MOST_LOADS_OF_A_WARP = 2048

# A long shared dim is cut into runs, which are accumulated independently. They are given to separate thread
# blocks only if that is estimated to be this many times as fast.
LEAST_SPEEDUP_FROM_RUNS = 1.5
# The fold is the launch that then adds the runs' totals. Each of its threads has this many loads in flight.
FOLD_LOADS = 32

# TMA stores a tile from shared memory, so a tile that is larger than this is stored in halves.
LARGEST_TMA_STORE_BYTES = 1 << 15
# A result that TMA cannot store is stored one element at a time. If it has more elements than this, the
# general kernel computes it.
MOST_SINGLE_STORES = 1 << 17
# Such stores take up to 5 times as long from a tile that is wider than this.
WIDEST_TILE_FOR_SINGLE_STORES = 32
# The TMA kernel's float32 tile is one column wide, and its TF32 tiles are small too. Each is used if there
# are at most this many tiles per multiprocessor.
MOST_WAVES_OF_SMALL_TILES = 4
# The float32 tile is also used for fewer columns than this, which would leave most of a wider tile idle.
FEWEST_COLUMNS_FOR_A_WIDE_TILE = 5

# An operand may be copied to a faster layout if it is no larger than this, or no larger than the result.
MOST_COPIED_BYTES = 32 << 20
# The shared dim must also be at least this long, for the product to repay the copy's launch.
SHALLOWEST_COPIED_DEPTH = 512
SLOW_FLOAT32_PRODUCT = 1 << 27  # With this many multiplications, a float32 product repays it at any depth.
COPY_TILE_HEIGHT, COPY_TILE_WIDTH = 16, 64
