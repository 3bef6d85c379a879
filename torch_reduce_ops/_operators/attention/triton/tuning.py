"""Numbers that change the speed of Triton's attention, and never a bit of a result. Tuned on an H100."""

from typing import NamedTuple


class Tile(NamedTuple):
    """The rows that one program holds, and how it walks the other side."""

    height: int  # The queries that `query_kernel` holds, or the keys that `key_kernel` does.
    step: int  # The rows of the other side that it takes at a time. For keys this must be KEYS_PER_BLOCK.
    warps: int
    stages: int  # The steps whose rows are in flight through shared memory.
    most_elements: int  # The limit on its height times a head's size, for its totals to stay in registers.


# The tiles of each kernel by the bytes of an element, tallest first.
QUERY_TILES = {
    2: (Tile(64, 64, 4, 3, 64 * 256), Tile(16, 64, 4, 3, 16 * 256)),
    4: (Tile(64, 64, 8, 2, 64 * 64), Tile(16, 64, 8, 2, 16 * 256)),
}
KEY_TILES = {
    2: (Tile(64, 32, 4, 3, 64 * 128), Tile(32, 32, 8, 2, 32 * 256)),
    4: (Tile(32, 16, 8, 2, 32 * 256),),
}
# One wgmma, the tensor core instruction of sm_90, takes this many rows with this many warps.
WGMMA_ROWS, WGMMA_WARPS = 64, 4
# TMA fetches the keys and values from this many queries on. It saves a prefill 4%, or 23% with heads of 256,
# and would cost decoding 6%.
FEWEST_TMA_QUERIES = 16
# Where several programs share a tile of queries, each takes this many of the values' columns.
VALUE_PART_COLUMNS = 32
# Each program of `span_kernel` takes this many rows of a mask.
SPAN_ROWS = 2
