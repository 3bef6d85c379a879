"""Numbers that change the speed of the CUDA reductions, and never a bit of a result. Tuned on an H100.

A percentage is the time that the cases which a number applies to lose without it, in the geometric mean. A
length counts elements. The numbers for folds and for the strided kernel are in csrc/cuda/reduce/.
"""

# All families

# A launch with fewer blocks leaves memory idle, so its rows are split further.
BLOCKS_PER_MULTIPROCESSOR = 8
# Blocks have this size where finer ones share the multiprocessors more evenly.
SMALL_BLOCK_THREADS = 128
# A result up to this share of the L2 cache stays there, if a large input is marked to be evicted first.
RESULT_SHARE_OF_CACHE = 1 / 3
# Gaps up to this share of the data are staged with it, as one range.
MOST_WASTED_SHARE = 1 / 8
# This many ways to share a staged range among threads are compared, for the fewest steps.
PASSES_TRIED = 4
# A row up to this size is not split: a block reads it in about the time that a fold would add.
UNSPLIT_BYTES = 1 << 16
# Splits shrink down to this size where that fills the GPU (14%).
SHORTEST_SPLIT_BYTES = 16384

# short_rows

# In longer rows, a lane to each vector shuffles too much.
SHORT_ROW_BYTES = 256
# The limit is lower with an index, which makes each shuffle three (37%).
INDEXED_SHORT_ROW_BYTES = 128

# few_rows

# Each row gets a block, as long as that makes at most this many threads for each multiprocessor.
ONE_WAVE_THREADS = 1024

# cluster_rows

# One block takes a longer row in several rounds, while a cluster takes it in one.
CLUSTER_ROW_BYTES = 16384
# Each block has this many warps, for as long as the cluster can still grow.
CLUSTER_WARPS = 8
# Few rows get larger clusters, up to this load.
CLUSTER_BLOCKS_PER_MULTIPROCESSOR = 2
# Only this share of the multiprocessors can join a cluster. The rest are left over in their GPCs.
CLUSTERED_SHARE = 3 / 4

# long_rows

# With an index, blocks are this small. Fewer warps then take more tiles each, and shuffle once (3%).
INDEXED_ROW_THREADS = 128
# Even where there are enough rows, longer ones are split, to even out the last wave.
WHOLE_ROW_BYTES = 1 << 17
# This is the usual size of a split. Shorter ones only add partials.
SPLIT_BYTES = 1 << 16

# tiny_rows

# A block stages this much, which is four vectors in flight for each thread.
TINY_TILE_BYTES = 16384
# Small inputs get smaller tiles, so as to have this many blocks.
TINY_BLOCKS_PER_MULTIPROCESSOR = 2

# shifted_rows

# This is the least input that is worth a block's start.
SHIFTED_TILE_BYTES = 8192
# A small block takes this much of a row that is split.
SHIFTED_SPLIT_BYTES = 16384
# A block takes more rows, up to this many rounds of its threads, until this share of its lanes has work (4%).
SHIFTED_ROUNDS, BUSY_SHARE = 2, 0.85

# staged_runs

# Slices seldom cross between longer runs, so staging those does not pay.
STAGED_RUN_BYTES = 2048
# A block stages this much.
RUN_TILE_BYTES = 16384
# It stages half as much if the input would leave less than this to each block of a full launch (9%).
RUN_SMALL_INPUT_BYTES = 8192
# More rows in a block would make the splits too short.
RUN_ROWS_PER_SPLIT = 8
# The rows go to at least this many blocks, so that a last block with fewer rows costs little.
RUN_FEWEST_BLOCKS = 8
# A block that fills less than this share of a tile is not worth its start.
RUN_LEAST_FILL = 1 / 4
# A block that takes more than this share of the limit on shared memory leaves room for too few others.
RUN_SHARED_SHARE = 3 / 4

# columns and scalar_columns

# A thread takes this many rows of the matrix. Four batches pay for its share of the block's reduction.
COLUMN_DEPTH = 32
# The threads across a block cover at least a cache line of vectors, or are half a warp with single elements.
FEWEST_THREADS_ACROSS, FEWEST_SCALAR_THREADS_ACROSS = 8, 16
# With fewer blocks across, the columns are shared out evenly among them.
EVEN_BLOCKS = 4
# A multiprocessor runs this many threads at once.
RESIDENT_THREADS = 1024
# It runs half as many if a thread's accumulators are larger than this, or have an index.
WIDE_ACCUMULATOR_BYTES = 64
# Longer columns may take deep blocks that all run at once.
ONE_WAVE_LENGTH = 128
# Where up to this many threads would share a one-byte column, one takes it alone, and stores vectors.
BYTE_THREADS_DOWN = 4
# With up to this many threads down, a small block is wide enough.
SMALL_BLOCK_THREADS_DOWN = 4
# This much shared memory is for accumulators. The rest pads their rows.
COLUMN_SHARED_BYTES = 44 * 1024
# Loads of narrow columns prefetch their neighbours if the input spans at most this multiple of its size.
DENSE_SPAN = 1.25
# The strided kernel takes columns that would be split, up to this input for each multiprocessor (15%). The
# first limit is for those that can be loaded in aligned vectors, and the second for single elements.
STRIDED_ALIGNED_BYTES, STRIDED_SCALAR_BYTES = 128 << 10, 512 << 10

# narrow_columns

# Threads that walked down a narrower matrix would each touch another cache line (37%).
NARROW_ROW_BYTES = 48
# A block stages this much, or half as much with an index, whose subtrees need the room.
NARROW_TILE_BYTES = 32768
# Less than this is not worth a block.
NARROW_LEAST_BYTES = 512
# Longer aligned columns are staged too, if their sums would need many registers (22%).
NARROW_ALIGNED_LENGTH = 8
# Other aligned columns are staged only if they are longer than this (13%).
NARROW_UNORDERED_LENGTH = 512

# staged_columns

# An aligned matrix that is one sector wide is staged, if its columns are up to this long (5%).
SCATTERED_ROW_BYTES, SCATTERED_LENGTH = 32, 64
# A smaller input has been read before staging would pay (14%).
STAGED_BYTES_PER_MULTIPROCESSOR = 16384
# Two-byte columns up to this long are read faster in shifted vectors (12%).
ONE_BATCH_LENGTH = 16
# A block stages this much at a time, so that eight blocks fit a multiprocessor.
TILE_BYTES = 12288
# A block stages an outer up to this size whole, as one range.
WHOLE_OUTER_BYTES = 28672
# Wider outers are cut into strips of about this size, and of at most this many words for each thread.
STRIP_BYTES, STRIP_ROUNDS = 18432, 4
# Blocks are this small, which sets up less, where there are this many full launches' worth of them (7%).
TINY_BLOCK_THREADS, TINY_BLOCK_WAVES = 64, 3
# Columns are shared among threads only if each gets this many rows of the matrix.
ROWS_PER_THREAD = 24
# This many lengths of a subtree are compared for their bank conflicts (66%).
DEPTHS_TRIED = 4
# With conflicts of up to this many ways, shared memory still keeps up with global memory.
HARMLESS_CONFLICTS = 4
# For long columns: a strip's width in words, and whether its columns are split. These are tried in turn.
STRIP_WORDS = (128, False), (64, False), (64, True), (32, True)
# The first of those that gives this many blocks is taken.
STRIPS_PER_MULTIPROCESSOR = 1.8
# Columns are split into one wave of blocks, which is this many.
SPLITS_PER_MULTIPROCESSOR = 3
# A strip is at least one 32-byte sector wide.
NARROWEST_STRIP_WORDS = 8
# Double-buffered tiles of this size leave room for the next launch's blocks beside these.
PIPELINED_TILE_BYTES = 13824
# A launch with under this many blocks takes deeper tiles, to have more loads in flight (11%).
FEW_BLOCKS_PER_MULTIPROCESSOR, DEEP_TILE_BYTES = 2.35, 21504
