"""Reduces values in Triton kernels, as binary trees where the order matters: `(a + b) + (c + d)`.

That is the package's fixed order of summation (docs/order.md), for up to 8192 elements. The compile-time
arguments are:

    LIFT, COMBINE, FINISH   from reducers.py: they map an element, combine two values, and map the total
    ORDERED                 whether the bits depend on the order of combining, as a float sum's do
    INDEXED                 whether this is argmax or argmin; otherwise the compiler drops all indices
"""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from .reducers import INTERPRETED, add, minimum, narrow, reduce_axis


@triton.jit
def combine(a, a_index, b, b_index, COMBINE: tl.constexpr, INDEXED: tl.constexpr):
    """Returns the combined value and its index. `a` comes before `b` in the row, and so wins a tie."""
    value = COMBINE(a, b)
    if INDEXED:
        a_index = tl.where((a == value) | (a != a), a_index, b_index)
    return value, a_index


@triton.jit
def _tree(values, COMBINE: tl.constexpr):
    """Reduces each row of a 2-D tile as a tree: neighbours first, then neighbours of those."""
    if values.shape[1] == 1:
        return tl.reshape(values, (values.shape[0],))
    else:
        pairs = tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2))
        if INTERPRETED:
            left, right = tl.split(pairs)
            return _tree(COMBINE(left, right), COMBINE)
        else:
            # This gives the same as `tl.split`, which takes ten times as long to compile.
            return _tree(reduce_axis(pairs, 2, COMBINE), COMBINE)


@triton.jit
def sum_rows(values):
    """Returns the sum of each row of a 2-D tile, in the fixed order."""
    return _tree(values, add)


@triton.jit
def _reduce_rows(values, COMBINE: tl.constexpr, ORDERED: tl.constexpr):
    # The interpreter takes the tree too, because it runs `tl.reduce` one element at a time.
    if ORDERED or INTERPRETED:
        return _tree(values, COMBINE)
    else:
        return reduce_axis(values, 1, COMBINE)


@triton.jit
def reduce_tile(values, indices, COMBINE: tl.constexpr, ORDERED: tl.constexpr, INDEXED: tl.constexpr):
    """Returns the total of each row of a 2-D tile, and the least of `indices` at which that occurs."""
    total = _reduce_rows(values, COMBINE, ORDERED)
    index = tl.zeros(total.shape, indices.dtype)
    if INDEXED:
        is_extreme = (values == total[:, None]) | (values != values)
        no_index: tl.constexpr = 2 ** (indices.dtype.primitive_bitwidth - 1) - 1
        index = _reduce_rows(tl.where(is_extreme, indices, no_index), minimum, False)
    return total, index


@triton.jit
def load_unrolled(
    pointers,
    stride,
    indices,
    end,
    mask,
    padding,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    INDEXED: tl.constexpr,
    ACC: tl.constexpr,
):
    """Loads COUNT consecutive elements per pointer, and returns their total and the index of their extreme.

    COUNT is a power of two, and the elements are combined as a binary tree. `indices` has the index in the
    row of the element at each pointer, and the first load is FIRST elements after that one. Each element has
    a load of its own, so the tree needs no shuffle. Elements from index `end` on, and those that `mask`
    excludes, count as `padding`.
    """
    if COUNT == 1:
        values = LIFT(tl.load(pointers + FIRST * stride, mask & (indices < end - FIRST), padding), ACC)
        return values, tl.broadcast_to(indices + FIRST, values.shape)
    else:
        HALF: tl.constexpr = COUNT // 2
        a, a_index = load_unrolled(
            pointers, stride, indices, end, mask, padding, FIRST, HALF, LIFT, COMBINE, INDEXED, ACC
        )
        b, b_index = load_unrolled(
            pointers, stride, indices, end, mask, padding, FIRST + HALF, HALF, LIFT, COMBINE, INDEXED, ACC
        )
        return combine(a, a_index, b, b_index, COMBINE, INDEXED)


@triton.jit
def store_result(pointers, total, index, length, mask, FINISH: tl.constexpr, INDEXED: tl.constexpr):
    """Stores the results of rows of `length` elements: their indices, or their finished, rounded totals."""
    if INDEXED:
        tl.store(pointers, index, mask)
    else:
        tl.store(pointers, narrow(FINISH(total, length), pointers.dtype.element_ty), mask)


# A stack is a tuple that builds a binary tree one leaf at a time, as a binary counter counts. If bit i of the
# number of leaves so far is set, entry i holds the total of 2^i leaves. For example, after five leaves
# (0b101), entry 2 holds the total of leaves 0 to 3, and entry 0 holds leaf 4. Pushing leaf 5 then stores the
# total of leaves 4 and 5 in entry 1.


@triton.jit
def empty_stack(like, LEVELS: tl.constexpr):
    """Returns a stack for fewer than 2^LEVELS leaves, which have the shape and dtype of `like`."""
    stack = ()
    for _ in tl.static_range(LEVELS):
        stack += (like,)
    return stack


@triton.jit
def push(stack, leaf, leaves, COMBINE: tl.constexpr):
    """Returns the stack with one more leaf. `leaves` is the number that it held before."""
    pushed = ()
    for level in tl.static_range(len(stack)):
        pushed += (tl.where(leaves % (2 << level) == (1 << level) - 1, leaf, stack[level]),)
        leaf = COMBINE(stack[level], leaf)
    return pushed


@triton.jit
def stack_total(stack, last, leaves, COMBINE: tl.constexpr):
    """Returns the tree over the stack's `leaves` leaves followed by `last`. The stack is not changed."""
    for level in tl.static_range(len(stack)):
        last = tl.where((leaves >> level) % 2 == 1, COMBINE(stack[level], last), last)
    return last
