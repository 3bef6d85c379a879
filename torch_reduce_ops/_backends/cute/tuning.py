"""Numbers that change the speed of the CuTe kernels, and never a bit of a result.

All are powers of two, and were tuned on an H100.
"""

BLOCKS_PER_MULTIPROCESSOR = 8  # A launch with fewer leaves memory idle, so it is split further.
REGISTERS = 64  # For a thread; four blocks then fit a multiprocessor.
WIDE_REGISTERS = 128  # Where a thread holds a whole tile of values.

# Reductions along rows
ROW_THREADS = 256  # The most that the kernels allow. At least 32.
TINY_ROWS_PER_THREAD = 8  # Loads in flight,
TINY_BYTES_PER_THREAD = 64  # as long as they hold no more than this.
SHORT_ROW_VECTORS = 16  # Past this, a lane to each vector shuffles too much. At most 32.
SHORT_ROWS_PER_GROUP = 4  # Loads in flight.
FEWEST_SHORT_ROWS = 512  # In an outer. A block of short rows stays within one, so fewer would leave it idle.
TILES_PER_WARP = 1  # More warps hide latency better than a loop does.
WHOLE_ROW_BYTES = 1 << 16  # With rows enough, longer ones are split to even out the last wave.
UNSPLIT_BYTES = 1 << 16  # A block reads this much in about the time that a fold would add.
SPLIT_BYTES = 1 << 15  # Of a split row with no order to keep: one round of a block.
SHORTEST_SPLIT_BYTES = 8192  # Splits shrink to fill the GPU, until a block's start would dominate.
FOLD_LOADS = 8  # Partials that a thread has in flight,
ORDERED_FOLD_LOADS = 16  # and where adding them in turn must hide the next loads.

# Reductions down columns
COLUMN_THREADS = 256  # The most that the kernels allow. At least 32.
COLUMN_VECTORS = 32  # Threads across long columns, so that a warp reads one contiguous range.
COLUMN_BATCH_ROWS = 8  # Loads that a thread has in flight. 4 or 8.
COLUMN_BATCHES = 8  # For a thread, which keeps the partials few. At most 8.

# add
ADD_THREADS = 256  # The most that the kernels allow. At least 32.
ADD_VECTORS_PER_THREAD = 1  # A flat add has no index arithmetic to spread over more.
ADD_SCALARS_PER_THREAD = 8  # Makes up for the narrow loads.
ADD_STRIDED_VECTORS = 2  # More loads in flight hide the divisions.
ADD_STRIDED_SCALARS = 4
ADD_TILE = 64  # The side of a transposed tile; twice that for narrow elements, to cover cache lines.
