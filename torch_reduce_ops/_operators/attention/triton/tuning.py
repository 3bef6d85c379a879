"""Numbers that change the speed of Triton's attention, and never a bit of a result. Tuned on sm_90."""

from typing import NamedTuple


class Tile(NamedTuple):
    """The work of one thread block, which holds queries and loops over keys, or the other way round."""

    height: int  # The rows that it holds.
    step: int  # The rows per step of its loop. In the forward pass it must be KEYS_PER_BLOCK.
    warps: int
    stages: int  # The steps whose rows are in flight through shared memory.
    widest_head: int  # The largest padded head size whose totals still suit the registers.
    registers: int | None = None  # The most for each thread. With None ptxas chooses, and may take too few.


# The tiles of each kernel by the size of an element in bytes. A call takes the first that fits.
FORWARD_TILES = {
    2: (Tile(64, 64, 4, 3, 256), Tile(16, 64, 4, 3, 256), Tile(16, 64, 8, 2, 512)),
    4: (Tile(64, 64, 8, 2, 64, 128), Tile(64, 64, 8, 2, 128, 255), Tile(16, 64, 8, 2, 512, 255)),
}
ONE_QUERY_TILES = {
    2: (Tile(8, 64, 4, 3, 256), Tile(16, 64, 4, 3, 256), Tile(16, 64, 8, 2, 512)),
    4: (Tile(16, 64, 8, 2, 512),),
}
QUERY_GRADIENT_TILES = {
    2: (Tile(64, 64, 4, 3, 256), Tile(16, 64, 4, 3, 256), Tile(16, 32, 8, 2, 512)),
    4: (Tile(64, 32, 8, 2, 64), Tile(16, 32, 8, 2, 256), Tile(16, 16, 8, 2, 512)),
}
KEY_GRADIENT_TILES = {
    2: (Tile(64, 32, 4, 3, 128), Tile(64, 32, 8, 2, 256), Tile(32, 32, 8, 2, 256), Tile(16, 32, 8, 2, 512)),
    4: (Tile(32, 16, 8, 2, 128), Tile(16, 16, 8, 2, 512)),
}
# A tile with fewer rows than this is taken only if it holds all the query heads that read the same keys.
FEWEST_ROWS_FOR_A_LARGE_GROUP = 16
# One wgmma, the tensor core instruction of sm_90, takes this many rows.
WGMMA_ROWS = 64

# The programs that run together should read at most this share of the L2 cache.
BAND_SHARE_OF_CACHE = 0.4
# The splits are spread over programs if a head of keys has at most this many rows of queries. Their states
# then take at most a sixteenth of the memory of the keys and values.
ALWAYS_SPREAD_ROWS = 64
# Up to this many rows they are spread too, but only if the tiles alone would leave the GPU idle.
MOST_SPREAD_ROWS = 256
RESIDENT_PROGRAMS = 3  # How many decoding programs fit a multiprocessor.
# The host knows only a bound on the splits of packed sequences, and a program with nothing to do still takes
# about a microsecond. So it launches only this many times the programs that fit the GPU, and they take turns.
TURN_TAKING_WAVES = 3

# The rows and columns of a mask that a program reads at a time to find the keys that each query sees.
SPAN_TILE, ONE_QUERY_SPAN_TILE = (2, 1024), (1, 8192)
# Up to this many queries fill so few tiles that ordering them by their first key gains nothing.
MOST_UNORDERED_QUERIES = 16
