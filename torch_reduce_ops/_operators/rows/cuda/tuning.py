"""Numbers that change the speed of the CUDA row kernels, and never a bit of a result. Tuned on an H100.

A percentage is the slowdown without that setting, as a geometric mean over the cases that it applies to.
"""

SMALL_BLOCK_THREADS = 128  # Small blocks share the multiprocessors more evenly.
PREFETCH_BYTES = 3 << 20  # Rows are brought to L2 this far ahead. At 8 MiB, results push them out again.
MAX_LOSSES_FOR_ONE_BLOCK = 1 << 15  # Up to this many losses, a single block takes their sum or mean.

# The row kernel (row.py), which holds aligned rows in registers.

# Where rows are few, each is shared by more threads, up to this many for each multiprocessor: 15%.
FEW_ROWS_THREADS = 256
# A block that sums the gradients of a norm's parameters has at least this many threads. It has more if it
# needs them to take this many rows at once: 6%.
GROUP_BLOCK_THREADS = 256
GROUP_BLOCK_ROWS = 4
# Each partial sum of a parameter's gradient covers this many bytes of a column of the input. The partial sums
# then add a twelfth to the traffic.
GROUP_BYTES_PER_PARTIAL = 64
# Those sums may take this much shared memory, so that 512 threads fit a multiprocessor.
STACK_BYTES_PER_THREAD = 448

# The long row kernel (long_row.py), which holds a row in shared memory, one piece per block.

# A piece is the part of a row that one block holds, and a tile is 1024 elements of it. With pieces between
# these sizes, four to six blocks share a multiprocessor.
MIN_PIECE_BYTES, MAX_PIECE_BYTES = 32768, 53248
MIN_PIECE_TILES = 4  # Where rows are few, each is shared by more blocks, but none gets fewer tiles.
BYTES_PER_WARP = 7168  # A norm waits for its parameters, so it needs many warps: 15%.
# A formula with `exp` is limited by its instructions, and each warp adds some, so it takes fewer warps: 14%.
EXP_BYTES_PER_WARP = 14336

# The choice of a kernel for misaligned rows.

MAX_THREAD_ROW_ELEMENTS = 7  # Up to this length, one thread takes a row without shared memory: 30%.
MAX_STRIP_ROW_ELEMENTS = 2048  # Longer rows go to the long row kernel, whose tiles they fill.
MAX_WRITTEN_STRIP_ROW_ELEMENTS = 700  # The same limit where rows are also written, in vectors: 30%.

# The strip kernel (strip.py), which holds columns, or short misaligned rows, in shared memory. A strip is
# the neighbouring columns that one block takes, and a section is one element of each. A piece is the sections
# that the block copies to shared memory at a time.

STRIP_TILE_BYTES = 36864  # Whole columns take up to this, so that six blocks share a multiprocessor.
STRIP_PIECE_BYTES = 55296  # A piece of long columns may take more, which keeps clusters small: 25%.
MAX_STRIP_BYTES = 112 << 10  # Past this, a block has a multiprocessor to itself, and streaming is faster.
MIN_STRIP_PIECE_SECTIONS = 128  # Shorter pieces are not worth an exchange within a cluster.
RESIDENT_SECTION_BYTES = (64, 32)  # These widths are tried in turn for a strip that a cluster holds whole.
STREAMED_SECTION_BYTES = 64  # This is the width of a strip that is read again for each pass.
STRIP_BYTES_PER_THREAD = 192  # With this much shared memory each, 1024 threads fit a multiprocessor.
STRIP_THREAD_COST_ELEMENTS = 4  # A thread's own overhead takes as long as this many elements.
MAX_STRIP_STEPS = 4  # Each thread of the largest block takes up to this many short columns in turn.
