"""Constants that change the speed of the Triton kernels, and never a bit of a result."""

SHORT_TILE_BYTES = 8192
SHORT_WARPS = 4
"""Of a program over rows that each fit in one span."""

UNROLLED_LENGTH = 16
"""The longest misaligned row that one thread takes alone."""

MISALIGNED_UNROLL = 4
MISALIGNED_THREAD_LOADS = 32

LOOPED_SPAN_BYTES = 4096
LOOPED_WARPS = 1

WHOLE_ROW_BYTES = 1 << 16
"""The longest row that one program takes."""

PIECE_BYTES = 1 << 15
"""Of a split row with no order to keep."""

COLUMN_UNROLL = 16
COLUMN_WARPS = 8
COLUMN_TILE_BYTES = 128
"""Across long columns."""

ADD_TILE_BYTES = 4096
