"""The steps of a reduction in Triton, and conversions between dtypes.

A reduction has three steps (`_core/recipe.py`): *lift* each element to an accumulator (by squaring it, for
example), *combine* accumulators two at a time, and *finish* the total (by taking its root). A kernel takes
one function from each of LIFTS, COMBINES and FINISHES as a compile-time argument. ACC is the accumulator's
dtype.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._core.recipe import Combine, Finish, Lift

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""Whether kernels run on the CPU in Triton's interpreter, as they do in tests without a GPU."""


@triton.jit
def widen(x, ACC: tl.constexpr):
    """Converts to a wider dtype. bfloat16 is converted by a shift, so that the interpreter matches a GPU."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(ACC)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """Converts to a narrower dtype, rounding to nearest even.

    In the interpreter, bfloat16 is rounded with integer arithmetic, so that it matches a GPU.
    """
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def _drop_nan(x, ACC: tl.constexpr):
    wide = widen(x, ACC)
    return tl.where(wide == wide, wide, 0.0)


@triton.jit
def _abs(x, ACC: tl.constexpr):
    return tl.abs(widen(x, ACC))


@triton.jit
def multiply(a, b):
    """Returns `a * b`, and keeps the product from being fused with a later addition.

    Without the inline PTX, the compiler would pair float32 products on sm_100, and ptxas would then fuse
    them.
    """
    if a.dtype == tl.float32 and not INTERPRETED:
        return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], tl.float32, True, 1)
    else:
        return a * b


@triton.jit
def _square(x, ACC: tl.constexpr):
    wide = widen(x, ACC)
    return multiply(wide, wide)


@triton.jit
def _nonzero(x, ACC: tl.constexpr):
    if x.dtype == tl.bfloat16:
        x = widen(x, tl.float32)
    return (x != 0).to(ACC)


@triton.jit
def add(a, b):
    """Returns `a + b`. Floats use inline PTX, since Triton 3.8 can reorder a chain of plain additions."""
    if INTERPRETED or not a.dtype.is_floating():
        return a + b
    elif a.dtype == tl.float64:
        return tl.inline_asm_elementwise("add.rn.f64 $0, $1, $2;", "=d,d,d", [a, b], tl.float64, True, 1)
    else:
        return tl.inline_asm_elementwise("add.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)


@triton.jit
def _multiply(a, b):
    """The combining step of a product. Nothing is added to its result, so it need not prevent fusion."""
    return a * b


@triton.jit
def _or(a, b):
    return a | b


@triton.jit
def _and(a, b):
    return a & b


@triton.jit
def _xor(a, b):
    return a ^ b


@triton.jit
def _has_sign_bit(x):
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True) < 0


@triton.jit
def maximum(a, b):
    """Returns the maximum, where NaN wins and +0.0 > -0.0.

    A GPU's float32 `max` has those rules. For float64 and in the interpreter, they are spelled out.
    """
    if a.dtype.is_floating() and (INTERPRETED or a.dtype == tl.float64):
        return tl.where((a > b) | (a != a) | ((a == b) & _has_sign_bit(b)), a, b)
    else:
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    if a.dtype.is_floating() and (INTERPRETED or a.dtype == tl.float64):
        return tl.where((a < b) | (a != a) | ((a == b) & _has_sign_bit(a)), a, b)
    else:
        return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def reduce_axis(values, AXIS: tl.constexpr, COMBINE: tl.constexpr):
    """Reduces one axis in no promised order. `tl.reduce` takes a function only by name, hence the cases."""
    if COMBINE == add:
        return tl.reduce(values, AXIS, add)
    elif COMBINE == _multiply:
        return tl.reduce(values, AXIS, _multiply)
    elif COMBINE == _or:
        return tl.reduce(values, AXIS, _or)
    elif COMBINE == _and:
        return tl.reduce(values, AXIS, _and)
    elif COMBINE == _xor:
        return tl.reduce(values, AXIS, _xor)
    elif COMBINE == maximum:
        return tl.reduce(values, AXIS, maximum)
    else:
        tl.static_assert(COMBINE == minimum)
        return tl.reduce(values, AXIS, minimum)


@triton.jit
def _unchanged(total, length):
    return total


@triton.jit
def _divide_by_length(total, length):
    if total.dtype == tl.float32:
        return tl.div_rn(total, tl.zeros_like(total) + tl.cast(length, tl.float32))
    else:
        return total / tl.cast(length, tl.float64)


@triton.jit
def _square_root(total, length):
    if total.dtype == tl.float32:
        return tl.sqrt_rn(total)
    else:
        return tl.sqrt(total)


LIFTS = {
    Lift.SAME: widen,
    Lift.DROP_NAN: _drop_nan,
    Lift.ABS: _abs,
    Lift.SQUARE: _square,
    Lift.NONZERO: _nonzero,
}
COMBINES = {
    Combine.ADD: add,
    Combine.MULTIPLY: _multiply,
    Combine.MAX: maximum,
    Combine.MIN: minimum,
    Combine.OR: _or,
    Combine.AND: _and,
    Combine.XOR: _xor,
    Combine.ARGMAX: maximum,
    Combine.ARGMIN: minimum,
}
FINISHES = {
    Finish.NONE: _unchanged,
    Finish.DIVIDE_BY_LENGTH: _divide_by_length,
    Finish.SQUARE_ROOT: _square_root,
}
