"""Numbers that change the speed of the CUDA reductions, and never a bit of a result. Tuned on an H100.

A percentage in a comment is the slowdown without that rule, as a geometric mean over the benchmark cases that
it applies to. A length counts elements. Each heading names the function that uses the numbers below it. The
numbers for folds and for the strided kernel are in csrc/cuda/reduce/.

    row       the elements that are reduced to one result; a run is a contiguous part of it
    split     the part of a long row that one block takes; its total is a partial
    fold      the second launch, which combines a row's partials
    stage     to copy to shared memory; a tile is what a block stages or a warp loads at once
    vector    16 bytes; a slice is 32 bytes of a row, and a word is 4 bytes
    outer     one matrix of a batch whose columns are reduced; a strip is the columns that a block takes
    subtree   the consecutive elements of a column that one thread reduces
    index     the position that argmax and argmin carry beside each value
    wave      as many blocks as the GPU runs at once
"""

# All families

# A launch with fewer blocks per multiprocessor cannot saturate memory, so its rows are split further.
BLOCKS_PER_MULTIPROCESSOR = 8
# The block size in launches where many small blocks balance the multiprocessors better than few large ones.
SMALL_BLOCK_THREADS = 128
# If the result takes at most this share of the L2 cache, a large input is loaded with the evict-first policy,
# so that the result stays cached.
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

# For longer rows, one lane per vector needs too many shuffles.
SHORT_ROW_BYTES = 256
# The limit is lower with an index, since each step then takes three shuffles instead of one (37%).
INDEXED_SHORT_ROW_BYTES = 128

# few_rows

# Each row gets a block, as long as that makes at most this many threads for each multiprocessor.
ONE_WAVE_THREADS = 1024

# cluster_rows

# A longer row gets a cluster, which loads it at once where a single block would have to loop.
CLUSTER_ROW_BYTES = 16384
# A cluster gets more blocks until each has at most this many warps, or the cluster can grow no further.
CLUSTER_WARPS = 8
# With few rows, clusters grow until the launch has this many blocks per multiprocessor.
CLUSTER_BLOCKS_PER_MULTIPROCESSOR = 2
# Only this share of the multiprocessors can join a cluster. The rest are left over in their GPCs.
CLUSTERED_SHARE = 3 / 4

# long_rows

# The block size with an index. Fewer warps then take more tiles each, and each warp shuffles only once (3%).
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

# A block takes at least this much input, to repay the cost of starting it.
SHIFTED_TILE_BYTES = 8192
# A small block takes this much of a row that is split.
SHIFTED_SPLIT_BYTES = 16384
# A block takes more rows until BUSY_SHARE of its lanes have work, as long as its threads need at most
# SHIFTED_ROUNDS iterations (4%).
SHIFTED_ROUNDS, BUSY_SHARE = 2, 0.85

# many_slices_cross

# Slices seldom cross between runs that are longer than this.
SHORT_RUN_BYTES = 2048
# A row has many runs if it is at least this long, or half as long in a small input.
MANY_RUNS_BYTES = 4096
# An input is small if it has fewer bytes than this for each block of a launch that fills the GPU.
SMALL_INPUT_BYTES_PER_BLOCK = 8192
# Rows whose runs lie side by side are measured together, in this many groups.
GROUPS_OF_CLOSE_ROWS = 8

# columns and scalar_columns

# A thread takes this many rows of the matrix. These four batches of loads amortize the block's final
# reduction.
COLUMN_DEPTH = 32
# The fewest threads side by side in a block: a cache line of vectors, or half a warp that loads single
# elements.
FEWEST_THREADS_ACROSS, FEWEST_SCALAR_THREADS_ACROSS = 8, 16
# If fewer blocks than this cover all columns, each of them gets an equal number of columns.
EVEN_BLOCKS = 4
# A multiprocessor runs this many threads at once.
RESIDENT_THREADS = 1024
# A multiprocessor runs half as many threads if each one's accumulators are larger than this, or have an
# index.
WIDE_ACCUMULATOR_BYTES = 64
# Longer columns may take deep blocks that all run at once.
ONE_WAVE_LENGTH = 128
# If at most this many threads would share a one-byte column, one thread takes it alone, and stores vectors.
BYTE_THREADS_DOWN = 4
# Blocks have SMALL_BLOCK_THREADS if at most this many threads share a column.
SMALL_BLOCK_THREADS_DOWN = 4
# The shared memory for accumulators. The rest of a block's 48 KiB is left for padding against bank conflicts.
COLUMN_SHARED_BYTES = 44 * 1024
# Loads of narrow columns prefetch their neighbours if the input spans at most this multiple of its size.
DENSE_SPAN = 1.25
# The strided kernel takes columns that would be split, up to this many input bytes per multiprocessor (15%).
# The first limit is for columns that can be loaded in aligned vectors, and the second for those loaded
# singly.
STRIDED_ALIGNED_BYTES, STRIDED_SCALAR_BYTES = 128 << 10, 512 << 10

# narrow_columns

# A matrix up to this wide is staged, since threads that walked down it would each touch a different cache
# line (37%).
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

# An aligned matrix that is at most one 32-byte sector wide is staged, if its columns are up to this long
# (5%).
SCATTERED_ROW_BYTES, SCATTERED_LENGTH = 32, 64
# An input with fewer bytes per multiprocessor is too small for staging to pay (14%).
STAGED_BYTES_PER_MULTIPROCESSOR = 16384
# Two-byte columns up to this long are faster without staging, as aligned loads and a shift (12%).
ONE_BATCH_LENGTH = 16
# A block stages this much at a time, so that eight blocks fit a multiprocessor.
TILE_BYTES = 12288
# A block stages an outer up to this size whole, as one range.
WHOLE_OUTER_BYTES = 28672
# Wider outers are cut into strips of about this size, and of at most this many words for each thread.
STRIP_BYTES, STRIP_ROUNDS = 18432, 4
# Blocks shrink to TINY_BLOCK_THREADS, which lowers their setup cost, if there are more than TINY_BLOCK_WAVES
# times as many as fill the GPU (7%).
TINY_BLOCK_THREADS, TINY_BLOCK_WAVES = 64, 3
# Columns are shared among threads only if each gets this many rows of the matrix.
ROWS_PER_THREAD = 24
# This many lengths of a subtree are compared for their bank conflicts (66%).
DEPTHS_TRIED = 4
# With conflicts of up to this many ways, shared memory still keeps up with global memory.
HARMLESS_CONFLICTS = 4
# For long columns: a strip's width in words, and whether its columns are split. These are tried in turn.
STRIP_WORDS = (128, False), (64, False), (64, True), (32, True)
# The first entry of STRIP_WORDS that gives this many blocks per multiprocessor is taken.
STRIPS_PER_MULTIPROCESSOR = 1.8
# Columns are split so as to make one wave, which has this many blocks per multiprocessor.
SPLITS_PER_MULTIPROCESSOR = 3
# A strip is at least one 32-byte sector wide.
NARROWEST_STRIP_WORDS = 8
# Double-buffered tiles of this size leave room for the next launch's blocks beside these.
PIPELINED_TILE_BYTES = 13824
# A launch with fewer blocks per multiprocessor takes tiles of DEEP_TILE_BYTES, to have more loads in flight
# (11%).
FEW_BLOCKS_PER_MULTIPROCESSOR, DEEP_TILE_BYTES = 2.35, 21504
