"""The Triton kernel for `add`. A program adds one tile of TILE1 x TILE0 elements of the two fastest dims.

The operands have four dims, numbered from the fastest of `out` (AddGeometry in ../problem.py).
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import narrow, widen


@triton.jit
def _tile_pointers(base, index, strides, DENSE_DIM: tl.constexpr, VECTOR: tl.constexpr):
    """Returns the pointers to one operand's tile.

    The strides are already multiples of VECTOR. Rounding them down proves that to the compiler, which can
    then use vector loads.
    """
    index0, index1, index2, index3 = index
    stride0 = 1 if DENSE_DIM == 0 else strides[0] // VECTOR * VECTOR
    stride1 = 1 if DENSE_DIM == 1 else strides[1] // VECTOR * VECTOR
    batch_offset = index2 * (strides[2] // VECTOR * VECTOR) + index3 * (strides[3] // VECTOR * VECTOR)
    return base + (batch_offset + index1 * stride1 + index0 * stride0)


@triton.jit
def _add_tile(left, right, out, mask):
    a, b = tl.load(left, mask), tl.load(right, mask)
    if a.dtype.is_floating() and a.dtype.primitive_bitwidth == 16:
        tl.store(out, narrow(widen(a, tl.float32) + widen(b, tl.float32), a.dtype), mask)
    else:
        tl.store(out, a + b, mask)


@triton.jit
def add_kernel(
    left,
    right,
    out,
    size0,
    size1,
    size2,
    left0,  # From here on are each operand's strides in the four dims.
    left1,
    left2,
    left3,
    right0,
    right1,
    right2,
    right3,
    out0,
    out1,
    out2,
    out3,
    PDL: tl.constexpr,
    TILE0: tl.constexpr,
    TILE1: tl.constexpr,
    LEFT_DENSE_DIM: tl.constexpr,  # Which of dims 0 and 1 has a stride of 1, or -1 if neither has.
    RIGHT_DENSE_DIM: tl.constexpr,
    OUT_DENSE_DIM: tl.constexpr,
    VECTOR: tl.constexpr,  # The elements of one load. Every stride but the dense dim's is a multiple of it.
    SIZE0_IN_VECTORS: tl.constexpr,  # Whether `size0` is a multiple of VECTOR too.
):
    program = tl.program_id(0)
    tiles0, tiles1 = tl.cast(tl.cdiv(size0, TILE0), tl.int32), tl.cast(tl.cdiv(size1, TILE1), tl.int32)
    start0 = (program % tiles0).to(tl.int64) * TILE0
    start1 = (program // tiles0 % tiles1).to(tl.int64) * TILE1
    batch, size2 = program // tiles0 // tiles1, tl.cast(size2, tl.int32)
    index0, index1 = start0 + tl.arange(0, TILE0)[None, :], start1 + tl.arange(0, TILE1)[:, None]
    index = (index0, index1, (batch % size2).to(tl.int64), (batch // size2).to(tl.int64))
    left = _tile_pointers(left, index, (left0, left1, left2, left3), LEFT_DENSE_DIM, VECTOR)
    right = _tile_pointers(right, index, (right0, right1, right2, right3), RIGHT_DENSE_DIM, VECTOR)
    out = _tile_pointers(out, index, (out0, out1, out2, out3), OUT_DENSE_DIM, VECTOR)
    # With `early` 0, this waits for the previous kernel.
    begin_launch(0, PDL)
    if (start0 + TILE0 <= size0) & (start1 + TILE1 <= size1):
        _add_tile(left, right, out, None)
    else:
        end0 = size0 // VECTOR * VECTOR if SIZE0_IN_VECTORS else size0
        _add_tile(left, right, out, (index0 < end0) & (index1 < size1))
