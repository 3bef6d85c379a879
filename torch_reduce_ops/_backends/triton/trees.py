"""Combining accumulators. Each carries an index, which the compiler drops unless it is INDEXED."""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from .reducers import INTERPRETED, _add, least, narrow, reduce_axis


@triton.jit
def combine(a, a_index, b, b_index, COMBINE: tl.constexpr, INDEXED: tl.constexpr):
    """`a` comes before `b` in the row."""
    value = COMBINE(a, b)
    if INDEXED:
        a_index = tl.where((a == value) | (a != a), a_index, b_index)
    return value, a_index


@triton.jit
def _in_pairs(values, COMBINE: tl.constexpr):
    if values.shape[1] == 1:
        return tl.reshape(values, (values.shape[0],))
    else:
        pairs = tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2))
        if INTERPRETED:
            left, right = tl.split(pairs)
            return _in_pairs(COMBINE(left, right), COMBINE)
        else:
            # The same as splitting, which takes ten times as long to compile.
            return _in_pairs(reduce_axis(pairs, 2, COMBINE), COMBINE)


@triton.jit
def sum_rows(values):
    """In the fixed order, over the second of two dims."""
    return _in_pairs(values, _add)


@triton.jit
def _along_rows(values, COMBINE: tl.constexpr, ORDERED: tl.constexpr):
    # The interpreter runs tl.reduce an element at a time.
    if ORDERED or INTERPRETED:
        return _in_pairs(values, COMBINE)
    else:
        return reduce_axis(values, 1, COMBINE)


@triton.jit
def reduce_tile(values, indices, COMBINE: tl.constexpr, ORDERED: tl.constexpr, INDEXED: tl.constexpr):
    """Over the second of two dims."""
    total = _along_rows(values, COMBINE, ORDERED)
    index = tl.zeros(total.shape, indices.dtype)
    if INDEXED:
        hits = (values == total[:, None]) | (values != values)
        never: tl.constexpr = 2 ** (indices.dtype.primitive_bitwidth - 1) - 1
        index = _along_rows(tl.where(hits, indices, never), least, False)
    return total, index


@triton.jit
def load_unrolled(
    pointers,
    step,
    places,
    left,
    inside,
    fill,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    INDEXED: tl.constexpr,
    ACC: tl.constexpr,
):
    """The tree over COUNT neighbours of each place, a load for each, so that it needs no shuffle."""
    if COUNT == 1:
        values = LIFT(tl.load(pointers + FIRST * step, inside & (places < left - FIRST), fill), ACC)
        return values, tl.broadcast_to(places + FIRST, values.shape)
    else:
        HALF: tl.constexpr = COUNT // 2
        a, a_index = load_unrolled(
            pointers, step, places, left, inside, fill, FIRST, HALF, LIFT, COMBINE, INDEXED, ACC
        )
        b, b_index = load_unrolled(
            pointers, step, places, left, inside, fill, FIRST + HALF, HALF, LIFT, COMBINE, INDEXED, ACC
        )
        return combine(a, a_index, b, b_index, COMBINE, INDEXED)


@triton.jit
def store_result(pointers, total, index, length, inside, FINISH: tl.constexpr, INDEXED: tl.constexpr):
    if INDEXED:
        tl.store(pointers, index, inside)
    else:
        tl.store(pointers, narrow(FINISH(total, length), pointers.dtype.element_ty), inside)


@triton.jit
def empty_stack(like, LEVELS: tl.constexpr):
    """For a tree that is built a leaf at a time. Level i holds a finished subtree of 2^i leaves."""
    stack = ()
    for _ in tl.static_range(LEVELS):
        stack += (like,)
    return stack


@triton.jit
def push(stack, leaf, leaves, COMBINE: tl.constexpr):
    """`leaves` is how many came before."""
    pushed = ()
    for level in tl.static_range(len(stack)):
        pushed += (tl.where(leaves % (2 << level) == (1 << level) - 1, leaf, stack[level]),)
        leaf = COMBINE(stack[level], leaf)
    return pushed


@triton.jit
def onto_stack(stack, last, leaves, COMBINE: tl.constexpr):
    """The tree over the leaves so far, and then `last`."""
    for level in tl.static_range(len(stack)):
        last = tl.where((leaves >> level) % 2 == 1, COMBINE(stack[level], last), last)
    return last
