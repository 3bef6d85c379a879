"""Elementwise addition over tiles of the two fastest dims."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import narrow, widen


@triton.jit
def _tile_of(base, place, s0, s1, s2, s3, FASTEST: tl.constexpr, VECTOR: tl.constexpr):
    """The stride of dim FASTEST is 1 and the others are multiples of VECTOR; -1 if no such dim."""
    i0, i1, i2, i3 = place
    s0 = 1 if FASTEST == 0 else s0 // VECTOR * VECTOR
    s1 = 1 if FASTEST == 1 else s1 // VECTOR * VECTOR
    return base + (i2 * (s2 // VECTOR * VECTOR) + i3 * (s3 // VECTOR * VECTOR) + i1 * s1 + i0 * s0)


@triton.jit
def _add_tile(left, right, out, inside):
    a, b = tl.load(left, inside), tl.load(right, inside)
    if a.dtype.is_floating() and a.dtype.primitive_bitwidth == 16:
        tl.store(out, narrow(widen(a, tl.float32) + widen(b, tl.float32), a.dtype), inside)
    else:
        tl.store(out, a + b, inside)


@triton.jit
def add_kernel(
    left,
    right,
    out,
    size0,
    size1,
    size2,
    left0,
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
    LEFT_FASTEST: tl.constexpr,
    RIGHT_FASTEST: tl.constexpr,
    OUT_FASTEST: tl.constexpr,
    VECTOR: tl.constexpr,
    WHOLE_VECTORS: tl.constexpr,
):
    program = tl.program_id(0)
    tiles0, tiles1 = tl.cast(tl.cdiv(size0, TILE0), tl.int32), tl.cast(tl.cdiv(size1, TILE1), tl.int32)
    first0, first1 = (
        (program % tiles0).to(tl.int64) * TILE0,
        (program // tiles0 % tiles1).to(tl.int64) * TILE1,
    )
    batch, batches = program // tiles0 // tiles1, tl.cast(size2, tl.int32)
    i0, i1 = first0 + tl.arange(0, TILE0)[None, :], first1 + tl.arange(0, TILE1)[:, None]
    place = (i0, i1, (batch % batches).to(tl.int64), (batch // batches).to(tl.int64))
    lefts = _tile_of(left, place, left0, left1, left2, left3, LEFT_FASTEST, VECTOR)
    rights = _tile_of(right, place, right0, right1, right2, right3, RIGHT_FASTEST, VECTOR)
    outs = _tile_of(out, place, out0, out1, out2, out3, OUT_FASTEST, VECTOR)
    begin_launch(0, PDL)
    if (first0 + TILE0 <= size0) & (first1 + TILE1 <= size1):
        _add_tile(lefts, rights, outs, None)
    else:
        _add_tile(
            lefts, rights, outs, (i0 < (size0 // VECTOR * VECTOR if WHOLE_VECTORS else size0)) & (i1 < size1)
        )
