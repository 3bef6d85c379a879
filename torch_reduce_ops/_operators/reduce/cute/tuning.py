"""Numbers that change the speed of CuTe's reductions, and never a bit of a result.

All are powers of two, and were tuned on an H100.

A *row* is the elements that are reduced to one result, and a *vector* is 16 bytes. A *split* is the part of a
long row that one block takes, its total is a *partial*, and the *fold* kernel combines a row's partials. An
*ordered* reduction is a float sum or product, whose order of combining is fixed.
"""

BLOCKS_PER_MULTIPROCESSOR = 8  # A launch with fewer cannot saturate memory, so its work is split further.
ROW_REGISTERS = 64  # Per thread of the kernels for rows, so that four blocks fit a multiprocessor.
TILE_REGISTERS = 128  # Per thread of the columns and fold kernels, which hold many values at once.

# Rows that are contiguous in memory.

ROW_THREADS = 256  # This is the largest block that the kernels allow. The smallest is 32.
TINY_ROWS_PER_THREAD = 8  # A thread has this many rows in flight.
TINY_BYTES_PER_THREAD = 64  # A thread takes fewer rows if they would hold more than this.
SHORT_ROW_VECTORS = 16  # For longer rows, one lane per vector needs too many shuffles. The limit is 32.
SHORT_ROWS_PER_GROUP = 4  # A group of lanes has this many rows in flight.
# A block of short rows stays within one index of the slower kept dim, so it would be mostly idle with fewer
# rows per index.
FEWEST_SHORT_ROWS = 512
# One block reads this much in about the time that a fold would add. Splitting longer rows also evens out the
# last wave of blocks.
LONGEST_UNSPLIT_BYTES = 1 << 16
UNORDERED_SPLIT_BYTES = 1 << 15  # A block reads this much in one round.
SHORTEST_SPLIT_BYTES = 8192  # Splits shrink to fill the GPU, until a block's start would dominate.

# The fold.

FOLD_LOADS = 8  # A thread has this many partials in flight.
ORDERED_FOLD_LOADS = 16  # Adding this many in turn hides the latency of the next loads.

# Columns, where the reduced dim is not the fastest.

COLUMN_THREADS = 256  # This is the largest block that the kernel allows. The smallest is 32.
COLUMN_VECTORS = 32  # With this many threads across long columns, a warp reads one contiguous range.
COLUMN_BATCH_ROWS = 8  # A thread has this many loads in flight. It can be 4 or 8.
COLUMN_BATCHES = 8  # A thread takes this many batches, which keeps the partials few. It can be at most 8.
