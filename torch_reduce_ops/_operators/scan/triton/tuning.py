"""The numbers that affect only the speed of the scan in Triton. None of them changes a bit.

A line is the elements of one scan, and a chunk is 8192 of them.
"""

TILE_ACCUMULATOR_BYTES = 2048 * 4  # The size of the tile that a program scans at a time.
MOST_TILE_COLUMNS = 32  # The most neighbouring lines in a tile. In float32 they fill one cache line.
SHORTEST_TILE_ELEMENTS = 8  # Shorter lines share the kernel for this length.
WARPS = 4

# Where one program takes a whole line of several chunks, its tile and its warps are multiplied by this.
# That gains 7%.
LONG_LINE_FACTOR = 2

# How many loads of chunks' totals a warp has in flight. Adding up one batch hides the latency of the next.
CARRY_LOADS = 4
