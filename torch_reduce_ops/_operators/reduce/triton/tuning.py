"""Numbers that change the speed of Triton's reductions, and never a bit of a result. Tuned on an H100.

A *row* is the elements that are reduced to one result, and a *program* is a thread block. A *split* is the
part of a long row that one program takes, and a *span* is what it loads at once. A split's total is a
*partial*, and the *fold* kernel combines a row's partials. A *persistent* strategy holds a whole row in one
span.
"""

# Short rows, which a program reads with no loop.

SHORT_TILE_BYTES = 8192  # A program reads this much, so that each thread has four vectors in flight.
SHORT_WARPS = 4  # Small programs share the multiprocessors evenly.
# Strategies for rows up to this length are labelled "tile". Nothing else changes.
LONGEST_TILE_ELEMENTS = 128
LONGEST_PERSISTENT_BYTES = 2048  # For longer rows a loop is as fast, and needs no kernel for each length.
# The limit for misaligned rows, where each element takes a register.
LONGEST_MISALIGNED_PERSISTENT_ELEMENTS = 512
LONGEST_UNROLLED_ELEMENTS = 16  # One thread takes a misaligned row this short, which saves the shuffles.
MISALIGNED_UNROLL = 4  # A thread combines this many neighbouring elements before any shuffle.
MISALIGNED_THREAD_LOADS = 32  # Loads of single elements need this many in flight.

# Long rows, which a program reads a span at a time.

LOOPED_SPAN_BYTES = 4096  # One warp reads this much of an aligned row at a time, with no barrier.
WIDE_SPAN_BYTES = 16384  # A row this long is worth a barrier, to have more warps loading.
WIDE_WARPS = 8
LONGEST_UNSPLIT_BYTES = 1 << 16  # One program reads this much in about the time that a fold would add.
UNORDERED_SPLIT_BYTES = 1 << 16  # Shorter splits would only add partials.
FOLD_PREFETCH_CHUNKS = 256  # Adding this many partials in turn hides the latency of the next loads.

# Columns, where the reduced dim is not the fastest.

COLUMN_UNROLL = 16  # A thread has this many loads down a column in flight.
# A thread has fewer loads in flight if their elements would need more registers than this.
COLUMN_THREAD_ELEMENTS = 128
COLUMN_WARPS = 8  # Long columns need more threads down them.
COLUMN_TILE_BYTES = 128  # A tile of long columns is one cache line wide.
MISALIGNED_COLUMN_TILE_ELEMENTS = 64  # With loads of single elements, it is two warps wide.
MISALIGNED_COLUMNS_PER_THREAD = 4  # This makes up for the narrow loads.
SHORTEST_COLUMN_SPAN_ELEMENTS = 256  # A program goes this far down at a time, so that the partials are few.
BYTE_COLUMN_LOOPS = 4  # Splits of one-byte columns are this much longer, since their partials are wider.
