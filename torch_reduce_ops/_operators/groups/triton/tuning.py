"""The numbers that affect only the speed of reductions over groups in Triton. None of them changes a bit."""

# A long group is cut into pieces of this many rows, which are reduced in parallel. It must be a power of two.
PIECE_ROWS = 128

# A step is the rows of a group that are loaded at a time, and must be a power of two. Rows are *wide* if they
# are contiguous and long enough for threads to lie along them. *Narrow* rows are read one column at a time.
WIDE_STEP_ROWS = 8  # A thread has this many wide rows in flight.
NARROW_STEP_ELEMENTS = 32  # A warp reads one column of a group, with one value per lane.
SHORT_GROUP_STEP_ROWS = 4  # This replaces either step in a scatter whose groups average at most this many.

NARROW_TILE_ELEMENTS = 256  # With narrow rows, the values that a thread block loads per step.
# With wide rows, the most columns that a thread block takes. The second number is for 16-bit floats.
MOST_TILE_COLUMNS, MOST_TILE_COLUMNS_OF_HALVES = 128, 256

# The warps per block for wide rows whose tile has fewer than MOST_TILE_COLUMNS columns. Every other block is
# a single warp, which needs no barrier and is up to 5 times as fast.
WARPS_FOR_SHORT_ROWS = 2
