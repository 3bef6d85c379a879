"""Reductions over groups in Triton, with a grid that does not depend on the groups' lengths.

A group is cut, from its own start, into chunks and those into pieces: subtrees of the fixed order. Of the
whole pieces of all groups, at most one starts in each aligned window of PIECE rows, which gives it a
program and a slot. The same goes for whole chunks. A last launch adds what is left of each group.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import whole
from torch_reduce_ops._backends.triton.pdl import begin_launch, wait_for_previous
from torch_reduce_ops._backends.triton.reducers import narrow, widen
from torch_reduce_ops._backends.triton.trees import empty_stack, onto_stack, push, reduce_tile
from torch_reduce_ops._core.recipe import CHUNK

_CHUNK = tl.constexpr(CHUNK)
PIECES, CHUNKS, GROUPS = map(tl.constexpr, range(3))


@triton.jit
def _values(source, places, count, last, identity, LIFT: tl.constexpr, GATHERS: tl.constexpr):
    """The first `count` rows from a source, then `last`, then the identity."""
    base, stride, order, first, inside = source
    rows, wanted = first + places, places < count
    if GATHERS:
        rows = tl.load(order + rows, wanted, 0)
    values = LIFT(tl.load(base + rows * stride, wanted & inside), identity.dtype)
    return tl.where(wanted, values, tl.where(places == count, last, identity))


@triton.jit
def _leaf(
    source,
    at,
    count,
    last,
    identity,
    STEP: tl.constexpr,
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    GATHERS: tl.constexpr,
):
    """The tree over STEP rows from `at`. Single values lie across threads; a thread takes wide rows alone."""
    if identity.shape[1] == 1:
        places = at + tl.arange(0, STEP)[None, :]
        values = _values(source, places, count, last, identity, LIFT, GATHERS)
        return reduce_tile(values, places, COMBINE, True, False)[0][:, None]
    elif STEP == 1:
        return _values(source, at, count, last, identity, LIFT, GATHERS)
    else:
        left = _leaf(source, at, count, last, identity, STEP // 2, LIFT, COMBINE, GATHERS)
        return COMBINE(
            left, _leaf(source, at + STEP // 2, count, last, identity, STEP // 2, LIFT, COMBINE, GATHERS)
        )


@triton.jit
def _tree(
    source,
    count,
    last,
    leaves,
    identity,
    MOST: tl.constexpr,
    STEP: tl.constexpr,
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    GATHERS: tl.constexpr,
):
    """Over `count` rows and then `last`. No item has more than `leaves` of those, nor more than MOST."""
    steps, stack = tl.cdiv(leaves, STEP), empty_stack(identity, _levels(MOST // STEP))
    for step in range(steps):
        leaf = _leaf(source, step * STEP, count, last, identity, STEP, LIFT, COMBINE, GATHERS)
        stack = push(stack, leaf, step, COMBINE)
    return onto_stack(stack, identity, steps, COMBINE)


@triton.constexpr_function
def _levels(leaves):
    return leaves.bit_length()


@triton.jit
def _group_at(offsets, groups, places, searches):
    """The last group that starts at or before each place."""
    low, high = tl.zeros_like(places), tl.zeros_like(places) + groups
    for _ in range(searches):
        middle = (low + high) >> 1
        before = tl.load(offsets + middle) <= places
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low


@triton.jit
def store_group(out, result, destination, VECTOR: tl.constexpr, OPTIONS: tl.constexpr):
    """The kernel's last step, unless a scatter brings its own: writes a contiguous result."""
    total, _, group, matrix, column, inside = result
    groups, inner = destination[1], whole(destination[2], VECTOR)
    tl.store(out + (matrix * groups + group) * inner + column, narrow(total, out.dtype.element_ty), inside)


@triton.jit
def group_kernel(
    input,
    offsets,
    order,
    pieces,
    chunks,
    out,
    keys,
    outer,
    length,
    inner,
    outer_stride,
    stride,
    inner_stride,
    groups,
    items,
    searches,
    out_size,
    out_inner,
    out_outer_line_stride,
    out_inner_line_stride,
    out_stride,
    out_outer_stride,
    out_inner_stride,
    STAGE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    PIECE: tl.constexpr,
    STEP: tl.constexpr,
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    IDENTITY: tl.constexpr,
    IS_NORM: tl.constexpr,
    GATHERS: tl.constexpr,
    STORE: tl.constexpr,
    STORE_OPTIONS: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program takes HEIGHT of the `items`, which are windows or groups, in WIDTH lines each.

    `keys` and the numbers that start with `out_` say where the results go. Only STORE reads them.
    """
    # The later stages start early, and wait only before they read the totals of an earlier one.
    begin_launch(0 if STAGE == PIECES else length >= PIECE, PDL)
    length, groups, inner = tl.cast(length, tl.int64), tl.cast(groups, tl.int64), whole(inner, VECTOR)
    task = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    blocks = tl.maximum(tl.cdiv(inner, WIDTH), 1)
    item, matrix = task % items, task // items // blocks
    column = task // items % blocks * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (column < inner) & (matrix < outer)
    lines = input + whole(matrix * outer_stride, VECTOR) + (column * inner_stride if WIDTH == 1 else column)
    pieces += matrix * (length // PIECE) * inner + column
    chunks += matrix * (length // _CHUNK) * inner + column
    identity = tl.full((HEIGHT, WIDTH), IDENTITY, pieces.dtype.element_ty)

    SPAN: tl.constexpr = PIECE if STAGE == PIECES else _CHUNK
    place = item * SPAN + SPAN - 1
    group = item if STAGE == GROUPS else _group_at(offsets, groups, place, searches)
    start, end = tl.load(offsets + group), tl.load(offsets + tl.minimum(group + 1, groups))
    if STAGE == GROUPS:
        tl.device_assert(
            (start >= 0) & (start <= end) & (end <= length), "redux: offsets decrease, or leave the input"
        )
        if GATHERS:
            covers = (tl.load(offsets) == 0) & (tl.load(offsets + groups) == length)
            tl.device_assert(covers, "redux::group_reduce: an index is out of bounds")
    # Whatever the offsets hold, no address leaves a tensor.
    start = tl.minimum(tl.maximum(start, 0), length)
    end = tl.minimum(tl.maximum(end, start), length)

    if STAGE == GROUPS:
        size = end - start
        count = (size % PIECE).to(tl.int32)
        source = lines, whole(stride, VECTOR), order, end - count, inside
        total = _tree(source, count, identity, tl.max(count), identity, PIECE, STEP, LIFT, COMBINE, GATHERS)
        count = (size % _CHUNK // PIECE).to(tl.int32)
        if tl.max(size) >= PIECE:
            wait_for_previous(PDL)
            slots = pieces, inner, order, (end - size % _CHUNK) // PIECE, inside
            total = _tree(
                slots, count, total, tl.max(count) + 1, identity, _CHUNK // PIECE, STEP, widen, COMBINE, False
            )
            folded, whole_chunks = identity, size // _CHUNK
            for at in range(0, tl.max(whole_chunks), 8):
                for more in tl.static_range(8):
                    totals = chunks, inner, order, start // _CHUNK, inside
                    chunk = _values(totals, at + more, whole_chunks, identity, identity, widen, False)
                    folded = COMBINE(folded, chunk)
            total = COMBINE(folded, total)
        total = FINISH(COMBINE(identity, total), size)
        if IS_NORM:  # That of one element is its size, even where its square is out of range.
            alone = _values(source, 0, (size == 1).to(tl.int32), identity, identity, widen, GATHERS)
            total = tl.where(size == 1, tl.abs(alone), total)
        destination = (
            keys,
            out_size,
            out_inner,
            out_outer_line_stride,
            out_inner_line_stride,
            out_stride,
            out_outer_stride,
            out_inner_stride,
        )
        STORE(
            out,
            (total, size, group, matrix, column, inside & (group < groups)),
            destination,
            VECTOR,
            STORE_OPTIONS,
        )
    else:
        first = place - (place - start) % SPAN
        is_whole = (start <= place) & (first + SPAN <= end)
        if STAGE == PIECES:
            source, count = (lines, whole(stride, VECTOR), order, first, inside), tl.where(is_whole, PIECE, 0)
            total = _tree(
                source, count, identity, tl.max(count), identity, PIECE, STEP, LIFT, COMBINE, GATHERS
            )
            tl.store(pieces + item * inner, total, inside & is_whole)
        else:
            wait_for_previous(PDL)
            slots, count = (
                (pieces, inner, order, first // PIECE, inside),
                tl.where(is_whole, _CHUNK // PIECE, 0),
            )
            total = _tree(
                slots, count, identity, tl.max(count), identity, _CHUNK // PIECE, STEP, widen, COMBINE, False
            )
            tl.store(chunks + item * inner, total, inside & is_whole)
