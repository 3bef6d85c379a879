"""The steps of a recipe in Triton. Kernels take one of each as a compile-time argument."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._core.recipe import Combine, Finish, Lift

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(x, ACC: tl.constexpr):
    # By hand, since the interpreter does not convert bfloat16 as a GPU does.
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(ACC)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def _same(x, ACC: tl.constexpr):
    return widen(x, ACC)


@triton.jit
def _drop_nan(x, ACC: tl.constexpr):
    wide = widen(x, ACC)
    return tl.where(wide == wide, wide, 0.0)


@triton.jit
def _abs(x, ACC: tl.constexpr):
    return tl.abs(widen(x, ACC))


@triton.jit
def multiply(a, b):
    """For a product that may be added to. On sm_100 the compiler pairs products, which ptxas then fuses."""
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
def _add(a, b):
    """The vectorizer of Triton 3.8 can reorder a chain of float additions, but not of these instructions."""
    if INTERPRETED or not a.dtype.is_floating():
        return a + b
    elif a.dtype == tl.float64:
        return tl.inline_asm_elementwise("add.rn.f64 $0, $1, $2;", "=d,d,d", [a, b], tl.float64, True, 1)
    else:
        return tl.inline_asm_elementwise("add.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)


@triton.jit
def _multiply(a, b):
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
def _is_negative(x):
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True) < 0


@triton.jit
def _max(a, b):
    # Only a GPU's float32 instruction is known to order the two zeros.
    if a.dtype.is_floating() and (INTERPRETED or a.dtype == tl.float64):
        return tl.where((a > b) | (a != a) | ((a == b) & _is_negative(b)), a, b)
    else:
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _min(a, b):
    if a.dtype.is_floating() and (INTERPRETED or a.dtype == tl.float64):
        return tl.where((a < b) | (a != a) | ((a == b) & _is_negative(a)), a, b)
    else:
        return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def least(a, b):
    return tl.minimum(a, b)


@triton.jit
def reduce_axis(values, AXIS: tl.constexpr, COMBINE: tl.constexpr):
    """In no promised order. tl.reduce takes a function only by its name."""
    if COMBINE == _add:
        return tl.reduce(values, AXIS, _add)
    elif COMBINE == _multiply:
        return tl.reduce(values, AXIS, _multiply)
    elif COMBINE == _or:
        return tl.reduce(values, AXIS, _or)
    elif COMBINE == _and:
        return tl.reduce(values, AXIS, _and)
    elif COMBINE == _xor:
        return tl.reduce(values, AXIS, _xor)
    elif COMBINE == _max:
        return tl.reduce(values, AXIS, _max)
    elif COMBINE == _min:
        return tl.reduce(values, AXIS, _min)
    else:
        tl.static_assert(COMBINE == least)
        return tl.reduce(values, AXIS, least)


@triton.jit
def _as_it_is(total, length):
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
    Lift.SAME: _same,
    Lift.DROP_NAN: _drop_nan,
    Lift.ABS: _abs,
    Lift.SQUARE: _square,
    Lift.NONZERO: _nonzero,
}
COMBINES = {
    Combine.ADD: _add,
    Combine.MULTIPLY: _multiply,
    Combine.MAX: _max,
    Combine.MIN: _min,
    Combine.OR: _or,
    Combine.AND: _and,
    Combine.XOR: _xor,
    Combine.ARGMAX: _max,
    Combine.ARGMIN: _min,
}
FINISHES = {
    Finish.NONE: _as_it_is,
    Finish.DIVIDE_BY_LENGTH: _divide_by_length,
    Finish.SQUARE_ROOT: _square_root,
}
