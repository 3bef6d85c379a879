"""Constants that change the speed of the CuTe kernels, and never a bit of a result. All are powers of two."""

ROW_THREADS = 256
"""In a block of any kernel over rows. From 32 to 256."""

TINY_ROWS_PER_THREAD = 8
"""Halved while a thread would hold more than TINY_BYTES_PER_THREAD."""

TINY_BYTES_PER_THREAD = 64

SHORT_ROW_PACKS = 16
"""The longest row for the short-rows kernel. At most 32."""

SHORT_ROWS_PER_GROUP = 4

TILES_PER_WARP = 1
"""Of a long row or piece, when there are warps enough."""

WHOLE_ROW_BYTES = 1 << 16
"""The longest row that one block takes, when there are rows enough."""

UNSPLIT_BYTES = 1 << 16
"""The longest row that one block takes, however few the rows."""

PIECE_BYTES = 1 << 15
"""Of a split row with no order to keep."""

BLOCKS_PER_MULTIPROCESSOR = 8
"""A launch with fewer is split further, if it can be."""

COLUMN_THREADS = 256
"""From 32 to 256."""

COLUMN_PACKS = 32
"""Threads across long columns."""

COLUMN_BATCH_ROWS = 8
"""Rows that a thread has in flight; half as many where each takes two loads. 4 or 8."""

COLUMN_BATCHES = 8
"""The most that a thread takes of a column, unless the partials would grow too many. At most 8."""

ADD_THREADS = 256
"""From 32 to 256."""

ADD_PACKS_PER_THREAD = 1
ADD_SCALARS_PER_THREAD = 8
"""Both for a flat add. A strided one takes 2 packs or 4 scalars."""

ADD_TILE_BYTES = 256
"""The side of a transposed tile, which is kept between 64 and 128 elements."""
