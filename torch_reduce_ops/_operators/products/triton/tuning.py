"""Numbers that change the speed of the Triton products, and never a bit of a result. Tuned on an H100."""

from typing import NamedTuple


class Tile(NamedTuple):
    """The part of a result that one program computes at a time, and how it walks the shared dim."""

    height: int
    width: int
    depth: int  # The elements of the shared dim that one step of its loop takes.
    warps: int
    stages: int  # The steps whose operands are in flight through shared memory.
    # These two are fitted to timings: a multiprocessor's time for each element of the shared dim, and its
    # time to start and to store a tile. They are left out for a tile that is never compared with another.
    pace_ns: float = 0
    overhead_ns: int = 0
    persistent: bool = False  # Whether each multiprocessor gets one program, which takes many tiles.


# The tiles that each kernel chooses among, by the bytes of an element.
TMA_TILES = {
    2: (
        Tile(128, 256, 64, 8, 4, 9.9, 2400, persistent=True),
        Tile(128, 128, 64, 4, 5, 5.4, 900, persistent=True),
        Tile(128, 128, 64, 8, 5, 5.85, 1200),
        Tile(64, 128, 128, 4, 4, 3.15, 1900),
        Tile(64, 64, 128, 4, 6, 2.2, 1450),
        Tile(64, 32, 256, 4, 4, 1.7, 1100),
        Tile(128, 16, 128, 4, 5, 2.6, 300),
        Tile(64, 16, 256, 4, 5, 1.4, 900),
    ),
    4: (Tile(32, 1, 128, 1, 4, 4.4, 500),),
}
GENERAL_TILES = {
    2: (
        Tile(128, 256, 64, 8, 3, 10.9, 3300),
        Tile(128, 128, 64, 4, 3, 6.1, 1350),
        Tile(128, 64, 128, 8, 4, 4.2, 2400),
        Tile(64, 64, 64, 4, 4, 3.6, 300),
        Tile(64, 32, 128, 4, 6, 2.4, 400),
        Tile(64, 16, 128, 4, 5, 1.8, 300),
        Tile(16, 16, 256, 2, 6, 1.4, 500),
        Tile(16, 16, 16, 1, 2, 5, 80),
    ),
    4: (
        Tile(64, 64, 16, 4, 4, 29, 1000),
        Tile(32, 32, 32, 4, 4, 11, 500),
        Tile(16, 16, 64, 4, 4, 4.8, 500),
        Tile(16, 16, 16, 1, 2, 12, 80),
    ),
    8: (Tile(64, 64, 16, 4, 4, 24, 1500), Tile(32, 32, 32, 4, 4, 9, 700), Tile(16, 16, 32, 2, 4, 6, 300)),
}
DOT_PRODUCT_TILES = {2: Tile(16, 16, 256, 2, 5), 4: Tile(4, 4, 256, 1, 4), 8: Tile(16, 16, 64, 2, 5)}
# Short dot products take steps of this depth, since a deep tile would be mostly zeros.
SHALLOW_DOT_DEPTH = 32
# Every 16-bit product takes this tile on a GPU whose tiles give different bits.
FIXED_TILE = Tile(64, 64, 32, 4, 3)
# float64 takes this tile where it must stay off the tensor cores.
ONE_DEEP_TILE = Tile(64, 64, 1, 4, 1, 200, 0)

# Tiles are numbered down bands of this many, so that the programs of one wave cover about a square.
BAND_TILES = 8
# Hopper's tensor cores take no fewer rows than this, so a product with fewer is transposed.
FEWEST_TENSOR_CORE_ROWS = 64
# A warp's accumulators may fill half of its registers.
MOST_ACCUMULATORS_OF_A_WARP = 4096
# A warp may load this many single elements in a step. More spill, and take up to 20 times as long.
MOST_LOADS_OF_A_WARP = 2048

# Runs go to programs of their own only if the tiles' paces promise this speedup.
LEAST_SPEEDUP_FROM_RUNS = 1.5
# A thread of the fold has the totals of this many runs in flight, while it adds them in turn.
FOLD_LOADS = 32

# TMA stores a tile from shared memory, so a larger one is stored in halves.
LARGEST_TMA_STORE_BYTES = 1 << 15
# A result that TMA cannot store is stored by element. If it has more elements than this, it is left to the
# general kernel. A tile wider than this takes up to 5 times as long over such stores.
MOST_SINGLE_STORES = 1 << 17
WIDEST_TILE_FOR_SINGLE_STORES = 32
# float32 goes through TMA one column at a time. That pays while its tiles all run at once, in so many waves,
# or with fewer columns than this, which would leave most of a wider tile idle.
MOST_WAVES_OF_SINGLE_COLUMNS = 4
FEWEST_COLUMNS_FOR_A_WIDE_TILE = 5

# An operand is copied to a better layout up to this size, or the result's, if the shared dim is at least this
# long and so repays a launch.
MOST_COPIED_BYTES = 32 << 20
SHALLOWEST_COPIED_DEPTH = 512
COPY_TILE_HEIGHT, COPY_TILE_WIDTH = 16, 64
