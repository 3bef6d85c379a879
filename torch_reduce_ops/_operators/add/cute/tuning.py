"""Numbers that change the speed of CuTe's `add`, and never a bit of a result.

All are powers of two, and were tuned on an H100.
"""

THREADS = 256  # This is the largest block that the kernels allow. The smallest is 32.
UNIT_REGISTERS = 64  # With this many for each thread, four blocks fit a multiprocessor.
TILE_REGISTERS = 128  # A thread of the transposing kernel holds its whole share of a tile.

FLAT_VECTORS_PER_THREAD = 1  # A flat add has no index arithmetic that more vectors could share.
FLAT_SCALARS_PER_THREAD = 8  # This makes up for the narrow loads.
STRIDED_VECTORS_PER_THREAD = 2  # More loads in flight hide the divisions that find their addresses.
STRIDED_SCALARS_PER_THREAD = 4

TILE_SIDE_ELEMENTS = 64  # Vectors of narrow elements get twice this, so that a side covers cache lines.
