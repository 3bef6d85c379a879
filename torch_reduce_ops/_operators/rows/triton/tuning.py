"""Numbers that change the speed of the Triton row kernels, and never a bit of a result. Tuned on an H100.

A percentage is the slowdown without that setting, as a geometric mean over the cases that it applies to.
"""

TILE_ELEMENTS = 4096  # Short rows are taken many at a time, to fill four warps.
LAYER_NORM_TILE_ELEMENTS = 1024  # Tiles are smaller where two parameters' gradients take registers too: 85%.
MIN_TILE_WIDTH = 8  # All shorter rows share the kernel for this many elements.
THREAD_ELEMENTS = 32  # A thread's registers hold this many, counting the input and any gradient together.

# A thread may have this many registers for each parameter whose gradient it sums. With more, too few threads
# would be loading. The GPU runs RESIDENT_THREADS threads with that many registers at once.
REGISTERS_PER_PARAMETER = 128
RESIDENT_THREADS = 1 << 16

# A fold is a kernel that adds up the totals of a long sum's chunks, which have 8192 terms each, in turn.
PARAMETER_FOLD_LOADS = 64  # How many totals a thread has in flight, for a parameter's gradient.
VARIANCE_FOLD_LOADS = 8  # How many loads a whole warp has in flight, for the variance of one long row.
