"""Telling the compiler what the planner knows of an address."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl


@triton.jit
def whole(offset, VECTOR: tl.constexpr):
    """Rounding changes no value here. It tells the compiler how wide a load may be."""
    return tl.cast(offset, tl.int64) // VECTOR * VECTOR
