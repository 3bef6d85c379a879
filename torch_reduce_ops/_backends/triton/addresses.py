"""Tells the Triton compiler what the planner knows about the alignment of an address."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl


@triton.jit
def aligned(offset, VECTOR: tl.constexpr):
    """Returns an offset or a stride that is already a multiple of VECTOR elements, as an int64.

    Rounding it down changes no value, but lets the compiler prove that it may load VECTOR elements at once.
    """
    return tl.cast(offset, tl.int64) // VECTOR * VECTOR
