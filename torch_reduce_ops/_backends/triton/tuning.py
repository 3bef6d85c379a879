"""Numbers that change the speed of the Triton kernels, and never a bit of a result. Tuned on an H100."""

from typing import NamedTuple

# Reductions along rows
SHORT_TILE_BYTES = 8192  # Of a program over short rows: four vectors in flight for each thread.
SHORT_WARPS = 4  # Small programs share the multiprocessors evenly.
LONGEST_TILE = 128  # Only names the strategy: up to here a program takes many rows.
LONGEST_PERSISTENT_BYTES = 2048  # A loop ties from here on, and needs no kernel for each length.
LONGEST_MISALIGNED_PERSISTENT = 512  # The same, where each element is a load and takes a register.
UNROLLED_LENGTH = 16  # A thread takes a misaligned row this short alone, which saves the shuffles.
MISALIGNED_UNROLL = 4  # Neighbours that a thread adds before any shuffle.
MISALIGNED_THREAD_LOADS = 32  # Single elements need many loads in flight.
LOOPED_SPAN_BYTES = 4096  # What one warp takes of an aligned row at a time, with no barrier.
WIDE_SPAN_BYTES = 16384  # A row this long is worth a barrier, to have more warps loading.
WIDE_WARPS = 8
WHOLE_ROW_BYTES = 1 << 16  # One program reads this much in about the time that a fold would add.
SPLIT_BYTES = 1 << 16  # Of a split row with no order to keep; shorter ones only add partials.
FOLD_PREFETCH_CHUNKS = 256  # Adding this many partials in turn hides the latency of the next loads.

# Reductions down columns
COLUMN_UNROLL = 16  # Rows that a thread has in flight,
COLUMN_THREAD_ELEMENTS = 128  # as long as their widened elements fit its registers.
COLUMN_WARPS = 8  # Long columns need more threads down them.
COLUMN_TILE_BYTES = 128  # Across long columns: one cache line.
MISALIGNED_COLUMN_TILE = 64  # The same in single elements: two warps wide.
MISALIGNED_COLUMNS_PER_THREAD = 4  # Makes up for the narrow loads.
SHORTEST_COLUMN_SPAN = 256  # Rows that a program takes at a time, so that the partials are few.
BYTE_COLUMN_LOOPS = 4  # A one-byte column's partials are large beside its elements.

# add
ADD_TILE_BYTES = 2048  # One vector for each thread.
ADD_WARPS = 4
ADD_TILE_STEP = 4  # Tiles for short rows narrow by this factor, which keeps the compiled kernels few.
ADD_TRANSPOSED_TILE = 64  # A side covers whole cache lines in both directions.
ADD_TRANSPOSED_WARPS = 8

# Row operators
ROW_TILE_ELEMENTS = 4096  # Short rows are taken many at a time, to fill four warps.
ROW_THREAD_ELEMENTS = 32  # What registers hold; half as many where a gradient is read too.
NARROWEST_ROW_TILE = 8  # Shorter rows share this kernel.
LAYER_NORM_TILE_ELEMENTS = 1024  # Fewer where two parameters' gradients take registers too: 85%.
GROUP_REGISTERS = 128  # For each parameter whose gradient a thread sums. With more, too few threads load.
GROUP_THREADS = 1 << 16  # How many with that many registers run at once.
ROW_FOLD_LOADS = 64  # Chunks' totals in flight, while one thread adds them in turn,
VARIANCE_FOLD_LOADS = 8  # or a warp's loads of them, where it adds those of one long row.


class Tile(NamedTuple):
    height: int
    width: int
    depth: int
    warps: int
    stages: int
    pace: float  # Nanoseconds of a multiprocessor, for each element of the shared dim,
    overhead: int  # and to start and to store a tile. Both are fitted to timings.
    persistent: bool = False


# Matrix products, by the size of an element.
TMA_TILES = {
    2: (
        Tile(128, 256, 64, 8, 4, 9.9, 2400, True),
        Tile(128, 128, 64, 4, 5, 5.4, 900, True),
        Tile(128, 128, 64, 8, 5, 5.85, 1200),
        Tile(64, 128, 128, 4, 4, 3.15, 1900),
        Tile(64, 64, 128, 4, 6, 2.2, 1450),
        Tile(64, 32, 256, 4, 4, 1.7, 1100),
        Tile(128, 16, 128, 4, 5, 2.6, 300),
        Tile(64, 16, 256, 4, 5, 1.4, 900),
    ),
    4: (Tile(32, 1, 128, 1, 4, 4.4, 500),),
}
PRODUCT_TILES = {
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
    8: (
        Tile(64, 64, 16, 4, 4, 24, 1500),
        Tile(32, 32, 32, 4, 4, 9, 700),
        Tile(16, 16, 32, 2, 4, 6, 300),
    ),
}
FIXED_PRODUCT_TILE = Tile(64, 64, 32, 4, 3, 0, 0)  # For 16-bit floats on a GPU whose tiles disagree.
ONE_DEEP_TILE = Tile(64, 64, 1, 4, 1, 200, 0)  # For float64 without the tensor cores.
# A tile that takes dot products along its diagonal, by the size of an element.
DOT_TILES = {
    2: Tile(16, 16, 256, 2, 5, 0, 0),
    4: Tile(4, 4, 256, 1, 4, 0, 0),
    8: Tile(16, 16, 64, 2, 5, 0, 0),
}
RUN_LOADS = 32  # Totals of runs in flight, while a thread adds them in turn.
LEAST_GAIN_OF_RUNS = 1.5  # Runs go to programs of their own only if the tiles' paces promise so much.
PRODUCT_BAND = 8  # Tiles down a band: the programs of one wave then cover about a square.
MOST_SUMS_OF_A_WARP = 4096  # Half its registers.
MOST_LOADS_OF_A_WARP = 2048  # Of single elements in a step. More spill, and take up to 20 times as long.
LARGEST_STORE_BYTES = 1 << 15  # By TMA, which takes them from shared memory.
MOST_SINGLE_STORES = 1 << 17  # A larger result that TMA cannot store is left to the general kernel,
WIDEST_FOR_SINGLE_STORES = 32  # and a wider tile takes up to 5 times as long over them.
MOST_WAVES_OF_VECTORS = 4  # Few rows of float32 are taken one by one, while the tiles all run at once,
FEWEST_FOR_A_WIDE_TILE = 5  # or with fewer rows than this, which would leave most of a wider tile idle.
MOST_COPIED_BYTES = 32 << 20  # An operand is copied to a better layout up to this size, or the result's,
SHALLOWEST_COPIED = 512  # if the shared dim is long enough to repay a launch.
COPY_TILE = 16, 64
FEW_PRODUCT_ROWS = 64  # Hopper's tensor cores take no fewer.


class AttentionTile(NamedTuple):
    height: int  # The queries, or backward the keys, that a program holds.
    step: int  # Of the others, at a time. For keys it is part of the result's definition.
    warps: int
    stages: int
    most_elements: int  # Of its height times a head's size, for its sums to stay in registers.


# Attention, by the size of an element, tallest first.
QUERY_TILES = {
    2: (
        AttentionTile(64, 64, 4, 3, 64 * 256),
        AttentionTile(16, 64, 4, 3, 16 * 256),
    ),
    4: (AttentionTile(64, 64, 8, 2, 64 * 64), AttentionTile(16, 64, 8, 2, 16 * 256)),
}
KEY_TILES = {
    2: (
        AttentionTile(64, 32, 4, 3, 64 * 128),
        AttentionTile(32, 32, 8, 2, 32 * 256),
    ),
    4: (AttentionTile(32, 16, 8, 2, 32 * 256),),
}
WARPGROUP_TILE = 64, 4  # The rows and warps of one wgmma.
FEWEST_TMA_QUERIES = 16  # TMA saves a prefill 4%, or 23% with heads of 256, and costs decoding 6%.
VALUE_PART = 32  # Columns of the values, for each program that shares a tile of queries.
SPAN_ROWS = 2  # Of a mask, for each program that finds their first and last keys.

# Groups and scans
GROUP_PIECE = 128  # A long group is read in pieces of this many rows, each by any program.
GROUP_STEP_ROWS = 8  # Wide rows that a thread has in flight.
GROUP_STEP_ELEMENTS = 32  # Single values that a group reads at a time: a warp's.
GROUP_TILE_ELEMENTS = 256  # Of single values, over all the groups of a program.
GROUP_TILE_WARPS = (
    2  # For several narrow rows. Otherwise one warp works alone, with no barrier: up to 5 times as fast.
)
WIDEST_GROUP_TILE = 128
SHORT_GROUP_STEP = 4  # In place of either step, where most groups have only one row.
# How many entries of a scatter one program ranks, and how many others it compares them with at a time.
RANK_TILE = 128, 8
RANK_TILE_OF_ONE_LINE = 16, 512
LONGEST_RANKED_LINE = 128  # Comparing all pairs is quicker than a sort up to here,
MOST_RANKED_PAIRS = 1 << 28  # and for one line up to so many pairs,
MOST_RANKED_PAIRS_OF_LINES = 1 << 26  # or for several, which take a load for each pair.
SORT_BLOCK = 1024  # Entries that a program of the radix sort puts in order by itself.
SORT_WARPS = 8
SEARCH_BLOCK = 256  # Binary searches that a program makes side by side.
LAST_WRITES_BLOCK = 512
SCAN_TILE_ELEMENTS = 2048
SCAN_TILE_COLUMNS = 32  # At most: a cache line of float32.
SCAN_WARPS = 4
LONG_SCAN_FACTOR = 2  # Of the tile and its warps, where one program takes a line of several chunks: 7%.
CARRY_LOADS = 4  # Of a warp, over chunks' totals. Adding those in turn hides the latency of the next ones.
