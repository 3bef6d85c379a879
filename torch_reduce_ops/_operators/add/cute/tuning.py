"""Numbers that change the speed of CuTe's `add`, and never a bit of a result.

All are powers of two, and were tuned on an H100.
"""

THREADS = 256  # The block size. The kernels allow 32 to 256.
UNIT_REGISTERS = 64  # Per thread of `add_units`, so that four blocks fit a multiprocessor.
TILE_REGISTERS = 128  # Per thread of `add_tiles`, which holds its whole share of a tile.

FLAT_VECTORS_PER_THREAD = 1  # A contiguous add has no index arithmetic that more vectors could share.
FLAT_SCALARS_PER_THREAD = 8  # This makes up for the narrow loads.
STRIDED_VECTORS_PER_THREAD = 2  # More loads in flight hide the divisions that find their addresses.
STRIDED_SCALARS_PER_THREAD = 4

# Doubled for vectors of one- or two-byte elements, so that a side covers whole cache lines.
TILE_SIDE_ELEMENTS = 64
