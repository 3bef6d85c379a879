"""The numbers that affect only the speed of reductions over groups in Triton. None of them changes a bit."""

PIECE_ROWS = 128  # A long group is read in pieces of this many rows, each by any program.

# A step is the part of a group that is loaded at a time.
WIDE_STEP_ROWS = 8  # A thread has this many wide rows in flight.
NARROW_STEP_ELEMENTS = 32  # A group of single values is read by one warp, with a value for each lane.
SHORT_GROUP_STEP_ROWS = 4  # This replaces either step where most groups have only one row.

NARROW_TILE_ELEMENTS = 256  # The single values that a program loads in a step, over all of its groups.
MOST_TILE_COLUMNS = 128

# The warps of a program whose rows have fewer than MOST_TILE_COLUMNS. In any other program one warp works
# alone and needs no barrier, which is up to 5 times as fast.
WARPS_FOR_SHORT_ROWS = 2
