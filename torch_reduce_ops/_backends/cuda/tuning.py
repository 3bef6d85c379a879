"""Constants that change the speed of the CUDA kernels, and never a bit of a result."""

BLOCKS_PER_MULTIPROCESSOR = 8
"""A launch with fewer is split further, if it can be."""

RESULT_SHARE_OF_CACHE = 1 / 3
"""A result up to this size is kept in the L2 cache, by evicting a large input first."""

TINY_TILE_BYTES = 16384
"""What a block of the tiny-rows kernel stages."""

SHORT_ROW_BYTES = 256
"""The longest row for the short-rows kernel."""

ROW_THREADS = 256

WHOLE_ROW_BYTES = 1 << 17
"""The longest aligned row that one block takes, when there are rows enough."""

UNSPLIT_BYTES = 1 << 16
"""A block reads this much in about the time that a fold would add."""

PIECE_BYTES = 1 << 16
"""Of a split aligned row. An ordered one's are at most half this."""

SHORTEST_PIECE_BYTES = 16384
"""To which a row's pieces shrink when there are too few."""

CLUSTER_ROW_BYTES = 16384
"""A longer aligned row may be taken by a cluster of blocks."""

CLUSTER_WARPS = 8
"""In each of those blocks, while a cluster can still grow."""

SHIFTED_TILE_BYTES = 8192
"""The least that a block of the shifted-rows kernel reads."""

SHIFTED_PIECE_BYTES = 16384

COLUMN_DEPTH = 32
"""What a thread takes of a long column."""

NARROW_ROW_BYTES = 48
"""The widest row of columns that is staged in shared memory."""

NARROW_TILE_BYTES = 32768

SLAB_BYTES = 12288
"""About what a block stages of some columns at a time."""

STAGED_BYTES_PER_MULTIPROCESSOR = 16384
"""A smaller input is over before staging its columns would pay."""

STAGED_RUN_BYTES = 2048
"""The longest run that is staged."""

RUN_SLAB_BYTES = 16384
"""What a block stages of those runs."""

ALONGSIDE_ROWS = 32
ALONGSIDE_CHUNKS = 1024
"""With no more rows and no fewer chunks to each, an ordered fold runs while they are read."""
