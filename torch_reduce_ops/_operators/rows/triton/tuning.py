"""Numbers that change the speed of the Triton row kernels, and never a bit of a result. Tuned on an H100.

A percentage is what the cases that a number applies to lose without it, in the geometric mean.
"""

TILE_ELEMENTS = 4096  # Short rows are taken many at a time, to fill four warps.
LAYER_NORM_TILE_ELEMENTS = 1024  # Tiles are smaller where two parameters' gradients take registers too: 85%.
MIN_TILE_WIDTH = 8  # All shorter rows share the kernel for this many elements.
THREAD_ELEMENTS = 32  # A thread's registers hold so many, of the input and any gradient together.

# A thread may have this many registers for each parameter whose gradient it sums. With more, too few threads
# would be loading. The GPU runs RESIDENT_THREADS threads with that many registers at once.
REGISTERS_PER_PARAMETER = 128
RESIDENT_THREADS = 1 << 16

PARAMETER_FOLD_LOADS = 64  # So many chunks' totals are in flight while one thread adds them in turn.
VARIANCE_FOLD_LOADS = 8  # So many loads by a whole warp are in flight while it adds those of one long row.
