"""Numbers that change the speed of Triton's attention, and never a bit of a result. Tuned on an H100."""

from typing import NamedTuple


class Tile(NamedTuple):
    """The work of one thread block.

    `query_kernel` holds some queries and loops over the keys. `key_kernel` holds some keys and loops over the
    queries.
    """

    height: int  # The queries that `query_kernel` holds, or the keys that `key_kernel` does.
    step: int  # The keys or queries per step of the loop. For `query_kernel` it must be KEYS_PER_BLOCK.
    warps: int
    stages: int  # The steps whose rows are in flight through shared memory.
    most_elements: int  # The limit on `height` times the padded head size, to keep the totals in registers.


# The tiles of each kernel by the size of an element in bytes, tallest first.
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
# With at least this many queries, the keys and values are fetched by TMA, the copy engine of sm_90. It speeds
# a prefill up by 4%, or by 23% with a head size of 256, but it would slow decoding down by 6%.
FEWEST_TMA_QUERIES = 16
# Where several thread blocks share a tile of queries, each takes this many of the values' columns.
VALUE_PART_COLUMNS = 32
# Each thread block of `span_kernel`, which finds the keys that each query sees, takes this many mask rows.
SPAN_ROWS = 2
