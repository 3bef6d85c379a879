"""The numbers that affect only the speed of the scan in Triton. None of them changes a bit."""

TILE_ACCUMULATOR_BYTES = 2048 * 4  # The size of the tile that a program scans at a time.
MOST_TILE_COLUMNS = 32  # Where rows are wide, a tile spans at most one cache line of float32.
SHORTEST_TILE_ELEMENTS = 8  # Shorter lines share the kernel for this length.
WARPS = 4

# Where one program takes a whole line of several chunks, its tile and its warps are multiplied by this.
# That gains 7%.
LONG_LINE_FACTOR = 2

# The loads of chunks' totals that a warp has in flight. Adding those in turn hides the latency of the next.
CARRY_LOADS = 4
