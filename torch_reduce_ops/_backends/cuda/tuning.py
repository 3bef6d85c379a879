"""Constants that change the speed of the CUDA kernels, and never a bit of a result."""

TINY_TILE_BYTES = 16384
"""What a block of the tiny-rows kernel stages."""

SHORT_ROW_PACKS = 8
"""The longest row for the short-rows kernel."""

ROW_THREADS = 256
TILES_PER_WARP = 2
"""Of a long row or piece, when there are warps enough."""

WHOLE_ROW_BYTES = 1 << 17
"""The longest row that one block takes, when there are rows enough."""

PIECE_BYTES = 1 << 15
"""Of a split row with no order to keep."""

BLOCKS_PER_MULTIPROCESSOR = 8
"""A launch with fewer is split further, if it can be."""

UNSPLIT_BYTES = 1 << 16
"""A block reads this much in about the time that a fold would add."""

COLUMN_THREADS = 256
COLUMN_PACKS = 32
"""Threads across long columns."""

COLUMN_BATCHES = 8
"""The most that a thread takes of a column, unless the partials would grow too many."""

NARROW_ROW_BYTES = 48
"""The widest row of columns that is staged in shared memory."""

NARROW_TILE_BYTES = 32768
