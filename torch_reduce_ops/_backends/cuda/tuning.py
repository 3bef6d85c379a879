"""Numbers that change the speed of the CUDA kernels, and never a bit of a result. Tuned on an H100.

A percentage is what the cases that a number applies to lose without it, in the geometric mean.
"""

BLOCKS_PER_MULTIPROCESSOR = 8  # A launch with fewer leaves memory idle, so it is split further.
SMALL_BLOCK = 128  # Threads, where finer blocks share the multiprocessors more evenly.
RESULT_SHARE_OF_CACHE = 1 / 3  # Such a result stays in L2 if a large input is evicted first.
MOST_WASTED_SHARE = 1 / 8  # Gaps up to this share are copied with the data, as one range.
PASSES_TRIED = 4  # Ways to share a staged range among threads, compared for the fewest steps.

# Aligned rows
SHORT_ROW_BYTES = 256  # Past this, a lane to each vector shuffles too much.
INDEXED_SHORT_ROW_BYTES = 128  # An index makes each shuffle three: 37%.
ONE_WAVE_THREADS = 1024  # For each multiprocessor. Up to so many, each row gets a block.
INDEXED_ROW_THREADS = 128  # Fewer warps then take more tiles each, and shuffle once: 3%.
WHOLE_ROW_BYTES = 1 << 17  # With rows enough, longer ones are split to even out the last wave.
UNSPLIT_BYTES = 1 << 16  # A block reads this much in about the time that a fold would add.
SPLIT_BYTES = 1 << 16  # Shorter splits only add partials,
SHORTEST_SPLIT_BYTES = 16384  # but they shrink to this where that fills the GPU: 14%.
CLUSTER_ROW_BYTES = 16384  # One block takes a longer row in several rounds, and a cluster in one.
CLUSTER_WARPS = 8  # In each block, while the cluster can still grow.
CLUSTER_BLOCKS_PER_MULTIPROCESSOR = 2  # Few rows get larger clusters, up to this load.
CLUSTERED_SHARE = 3 / 4  # Of the multiprocessors; the rest are left over in their GPCs.

# Other rows
TINY_TILE_BYTES = 16384  # Staged by a block: four vectors in flight for each thread.
TINY_BLOCKS_PER_MULTIPROCESSOR = 2  # Small inputs get smaller tiles, to have this many.
SHIFTED_TILE_BYTES = 8192  # The least that is worth a block's start.
SHIFTED_SPLIT_BYTES = 16384  # Split rows take this much in a SMALL_BLOCK.
SHIFTED_ROUNDS = 2  # A block takes more rows, up to this many rounds of its threads,
BUSY_SHARE = 0.85  # until this share of its lanes has work: 4%.
STAGED_RUN_BYTES = 2048  # Slices seldom cross between longer runs, so staging them does not pay.
RUN_TILE_BYTES = 16384  # Staged by a block; half that for an input that would leave
RUN_SMALL_INPUT_BYTES = 8192  # less than this to each block of a full launch: 9%.
RUN_ROWS_PER_SPLIT = 8  # More rows in a block would make the splits too short.
RUN_FEWEST_BLOCKS = 8  # So that a last block with fewer rows costs little.
RUN_LEAST_FILL = 1 / 4  # Of a tile; a block with less is not worth its start.
RUN_SHARED_SHARE = 3 / 4  # Of the limit; more leaves too few blocks on a multiprocessor.

# Columns that threads walk down
COLUMN_DEPTH = 32  # Rows for a thread: four batches pay for its share of the block's reduction.
NARROWEST_VECTORS = 8  # Threads across: one cache line.
NARROWEST_SCALARS = 16  # The same with single elements: half a warp.
EVEN_BLOCKS = 4  # With fewer blocks across, the columns are shared out evenly among them.
RESIDENT_THREADS = 1024  # On a multiprocessor; half as many once a thread's accumulators
WIDE_ACCUMULATOR_BYTES = 64  # are larger than this, or have an index.
ONE_WAVE_LENGTH = 128  # Longer columns may take deep blocks that all run at once.
BYTE_THREADS_DOWN = 4  # Up to so many, one thread takes a one-byte column, and stores vectors.
SMALL_BLOCK_THREADS_DOWN = 4  # Up to so many, a SMALL_BLOCK is wide enough.
COLUMN_SHARED_BYTES = 44 * 1024  # For accumulators; the rest pads their rows.
STRIDED_ALIGNED_BYTES = 128 << 10  # Up to this for each multiprocessor, the strided kernel takes those
STRIDED_SCALAR_BYTES = 512 << 10  # that would be split, aligned or not: 15%.

# Columns in shared memory
NARROW_ROW_BYTES = 48  # Threads that walked down narrower rows would each touch another cache line: 37%.
NARROW_TILE_BYTES = 32768  # Halved with an index, whose subtrees need the room.
NARROW_LEAST_BYTES = 512  # Less than this is not worth a block.
NARROW_ALIGNED_LENGTH = 8  # Longer aligned columns are staged too if sums would need many registers: 22%.
NARROW_UNORDERED_LENGTH = 512  # Other aligned ones, only if they are this long: 13%.
SCATTERED_ROW_BYTES = 32  # Aligned rows of one sector are staged,
SCATTERED_LENGTH = 64  # in columns up to this long: 5%.
STAGED_BYTES_PER_MULTIPROCESSOR = 16384  # A smaller input is over before staging would pay: 14%.
ONE_BATCH_LENGTH = 16  # Two-byte columns up to this long are quicker from shifted vectors: 12%.
TILE_BYTES = 12288  # Staged by a block at a time, so that eight fit a multiprocessor.
WHOLE_OUTER_BYTES = 28672  # A block stages an outer up to this size whole, as one range.
STRIP_BYTES = 18432  # Wider outers are cut into strips of about this size,
STRIP_ROUNDS = 4  # and of at most this many words for each thread.
TINY_BLOCK = 64  # Threads, since fewer set up less, where there are
TINY_BLOCK_WAVES = 3  # this many launches' worth of blocks: 7%.
ROWS_PER_THREAD = 24  # Shorter columns are not shared among threads.
DEPTHS_TRIED = 4  # Subtree lengths that are compared for their bank conflicts: 66%.
HARMLESS_CONFLICTS = 4  # Up to four ways, shared memory still keeps up with global.
STRIP_WORDS = (128, 64)  # Widths for whole long columns, widest first,
SPLIT_STRIP_WORDS = (64, 32)  # and for split ones,
STRIPS_PER_MULTIPROCESSOR = 1.8  # until there are this many blocks.
SPLITS_PER_MULTIPROCESSOR = 3  # One wave of blocks.
NARROWEST_STRIP_WORDS = 8  # One 32-byte sector.
PIPELINED_TILE_BYTES = 13824  # Leaves room for the next launch's blocks beside these.
DEEP_TILE_BYTES = 21504  # More loads in flight, for launches with under
FEW_BLOCKS_PER_MULTIPROCESSOR = 2.35  # this many blocks: 11%.

# Folds. With few rows of many chunks, an ordered fold is long enough to run beside the read: 14%.
CONCURRENT_FOLD_ROWS = 32
CONCURRENT_FOLD_CHUNKS = 1024
DENSE_SPAN = 1.25  # Narrow columns prefetch their neighbours if the input has no larger gaps.

# Row operators
PREFETCH_BYTES = 3 << 20  # How far ahead rows are brought to L2. At 8 MiB, results push them out again.
MOST_LOSSES_FOR_A_BLOCK = 1 << 15  # One block sums up to so many, which keeps the call out of Python.

# Rows in registers
FEW_ROW_THREADS = 256  # Few rows are spread over up to this many threads a multiprocessor: 15%.
GROUP_BLOCK = 256  # Threads of a block that sums terms for a norm's parameters,
GROUP_BLOCK_ROWS = 4  # or more, to take this many rows at once: 6%.
GROUP_BYTES_PER_TERM = 64  # Of a column, for each partial sum. Those then add a twelfth to the traffic.
STACK_BYTES_PER_THREAD = 448  # Of shared memory for the sums, so that 512 threads fit a multiprocessor.

# Rows in shared memory
LONG_PIECE_BYTES = (53248, 32768)  # Between these, four to six blocks share a multiprocessor.
LONG_BYTES_PER_WARP = 7168  # A norm waits for its parameters, and needs the warps: 15%.
EXP_BYTES_PER_WARP = 14336  # `exp` leaves few instructions for a warp's own overhead: 14%.
FEWEST_PIECE_TILES = 4  # Few rows are spread over blocks of no fewer.

# Short misaligned rows, and columns, in shared memory
LONGEST_ROW_OF_A_THREAD = 7  # Misaligned rows up to this length are quicker without shared memory: 30%.
LONGEST_STRIP_ROW = 2048  # Longer ones fill a LongRow's tiles,
LONGEST_WRITTEN_STRIP_ROW = 700  # which pay sooner where they also write in vectors: 30%.
STRIP_TILE_BYTES = 36864  # Of whole columns, so that six blocks share a multiprocessor.
STRIP_PIECE_BYTES = 55296  # Of long columns, where smaller pieces would make larger clusters: 25%.
LARGEST_STRIP_BYTES = 112 << 10  # Past this, a block has a multiprocessor to itself, and streaming is faster.
SHORTEST_STRIP_PIECE = 128  # Lines. Shorter pieces are not worth an exchange.
HELD_LINE_BYTES = (64, 32)  # Widths of a strip that a cluster holds, widest first,
STREAMED_LINE_BYTES = 64  # and of one that it streams.
STRIP_BYTES_PER_THREAD = 192  # So that 1024 threads fit a multiprocessor.
STRIP_THREAD_COST = 4  # A thread's own overhead, in elements.
MOST_STRIP_STEPS = 4  # Short columns for each thread of the largest block.
