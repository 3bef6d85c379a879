"""Constants that change the speed of the Triton kernels, and never a bit of a result."""

SHORT_TILE_BYTES = 8192
SHORT_WARPS = 4
"""Of a program over rows that each fit in one span."""

UNROLLED_LENGTH = 16
"""The longest misaligned row that one thread takes alone, and the most elements that it takes."""

MISALIGNED_UNROLL = 4
MISALIGNED_THREAD_LOADS = 32

LOOPED_SPAN_BYTES = 4096
"""What one warp takes at a time of an aligned row."""

WIDE_SPAN_BYTES = 16384
WIDE_WARPS = 8
"""For a row of at least one such span."""

WHOLE_ROW_BYTES = 1 << 16
"""The longest row that one program takes."""

PIECE_BYTES = 1 << 16
"""Of a split row with no order to keep."""

COLUMN_UNROLL = 16
COLUMN_WARPS = 8
COLUMN_TILE_BYTES = 128
"""Across long columns."""

ADD_TILE_BYTES = 2048
