"""Numbers that change the speed of Triton's `add`, and never a bit of a result. Tuned on an H100."""

TILE_BYTES = 2048  # This gives each thread one vector.
WARPS = 4
TILE_NARROWING = 4  # For short rows, a tile narrows by this factor at a time, so few shapes are compiled.
TRANSPOSED_TILE_ELEMENTS = 64  # A square tile with this side covers whole cache lines in both directions.
TRANSPOSED_WARPS = 8
