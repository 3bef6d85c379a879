"""The Triton kernel that reduces groups, on a grid that does not depend on the groups' lengths.

The input is seen as (outer, length, inner). A *row* is `input[o, position, :]`, a *line* is `input[o, :, i]`,
and group `g` has the rows `offsets[g]:offsets[g + 1]`. The reduction has three parts: LIFT converts an
element to the accumulator, COMBINE joins two accumulators, and FINISH is applied to the total.

Each group is reduced in the fixed order (docs/order.md). It is cut, from its own start, into *chunks* of
CHUNK rows. A chunk is reduced as a binary tree, and the chunks' totals are combined from left to right. Here
a chunk is further cut into *pieces* of PIECE rows. That is a power of two, so each piece is a node of the
tree.

A *window* is an aligned range of PIECE rows of the input. Among the complete pieces of all groups, at most
one starts in each window: the one that holds the window's last row. So the host can give every window a task
and a slot for a total, without reading the offsets. With a PIECE of 4, and offsets of [0, 6, 16]:

    row       0  1  2  3 | 4  5  6  7 | 8  9 10 11 |12 13 14 15
    window         0     |     1      |     2      |     3
    piece     a  a  a  a | .  .  b  b | b  b  c  c | c  c  .  .

Windows 0, 1 and 2 reduce the pieces a, b and c. The rows marked "." are left over at the ends of their
groups. Complete chunks are assigned in the same way, to windows of a chunk's length.

The kernel is launched once for each of three stages:

    PIECES  reduces each complete piece, from the input.
    CHUNKS  reduces each complete chunk, from its pieces' totals.
    GROUPS  reduces what is left of each group, and combines that with the totals of its pieces and chunks.
"""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.pdl import begin_launch, wait_for_previous
from torch_reduce_ops._backends.triton.reducers import narrow, widen
from torch_reduce_ops._backends.triton.trees import empty_stack, push, reduce_tile, stack_total
from torch_reduce_ops._core.recipe import CHUNK

_CHUNK = tl.constexpr(CHUNK)
_FOLD_LOADS = tl.constexpr(8)  # The totals of chunks that are in flight while they are added in turn.
PIECES, CHUNKS, GROUPS = map(tl.constexpr, range(3))


@triton.jit
def _load(source, positions, count, last, identity, LIFT: tl.constexpr, GATHERS: tl.constexpr):
    """Returns the leaves of a tree at `positions`.

    The leaves are `count` rows with LIFT applied, then the value `last`, and then `identity` as padding.
    `source` says where the rows lie: row `i` is at `base + (first_row + i) * stride`, or with GATHERS at
    `base + order[first_row + i] * stride`. `line_mask` is false for the lines that do not exist.
    """
    base, stride, order, first_row, line_mask = source
    rows, is_row = first_row + positions, positions < count
    if GATHERS:
        rows = tl.load(order + rows, is_row, 0)
    values = LIFT(tl.load(base + rows * stride, is_row & line_mask), identity.dtype)
    return tl.where(is_row, values, tl.where(positions == count, last, identity))


@triton.jit
def _reduce_step(
    source,
    start,
    count,
    last,
    identity,
    STEP: tl.constexpr,
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    GATHERS: tl.constexpr,
):
    """Reduces STEP of the leaves that `_load` describes, from `start` on. STEP must be a power of two.

    If a task has one line, the leaves are spread across threads. If it has several, each thread builds the
    whole tree for its own lines.
    """
    if identity.shape[1] == 1:
        positions = start + tl.arange(0, STEP)[None, :]
        values = _load(source, positions, count, last, identity, LIFT, GATHERS)
        # The flags are ORDERED and INDEXED: reduce as a tree, and find no index.
        return reduce_tile(values, positions, COMBINE, True, False)[0][:, None]
    elif STEP == 1:
        return _load(source, start, count, last, identity, LIFT, GATHERS)
    else:
        HALF: tl.constexpr = STEP // 2
        left = _reduce_step(source, start, count, last, identity, HALF, LIFT, COMBINE, GATHERS)
        right = _reduce_step(source, start + HALF, count, last, identity, HALF, LIFT, COMBINE, GATHERS)
        return COMBINE(left, right)


@triton.constexpr_function
def _bit_length(number):
    return number.bit_length()


@triton.jit
def _tree(
    source,
    count,
    last,
    longest,
    identity,
    LIMIT: tl.constexpr,
    STEP: tl.constexpr,
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    GATHERS: tl.constexpr,
):
    """Reduces `count` rows of a source followed by `last` as a binary tree, for each of the program's tasks.

    `longest` is the most leaves that any of those trees has, and is at most LIMIT. The leaves are taken STEP
    at a time, and a stack holds the finished parts of the tree between steps.
    """
    steps, stack = tl.cdiv(longest, STEP), empty_stack(identity, _bit_length(LIMIT // STEP))
    for step in range(steps):
        subtree = _reduce_step(source, step * STEP, count, last, identity, STEP, LIFT, COMBINE, GATHERS)
        stack = push(stack, subtree, step, COMBINE)
    return stack_total(stack, identity, steps, COMBINE)


@triton.jit
def _find_group(offsets, groups, rows, search_steps):
    """Returns the last group that starts at or before each row, by a binary search.

    `search_steps` must be at least log2(groups).
    """
    low, high = tl.zeros_like(rows), tl.zeros_like(rows) + groups
    for _ in range(search_steps):
        middle = (low + high) >> 1
        starts_before = tl.load(offsets + middle) <= rows
        low, high = tl.where(starts_before, middle, low), tl.where(starts_before, high, middle)
    return low


@triton.jit
def store_group(out, result, out_layout, VECTOR: tl.constexpr, OPTIONS: tl.constexpr):
    """The usual STORE: writes each total to a contiguous `out` of shape (outer, groups, inner)."""
    total, _group_length, group, outer_index, column, mask = result
    _keys, groups, inner, _strides = out_layout
    inner = aligned(inner, VECTOR)
    tl.store(out + (outer_index * groups + group) * inner + column, narrow(total, out.dtype.element_ty), mask)


@triton.jit
def group_kernel(
    input,
    offsets,
    order,  # With GATHERS, the permutation of the rows that brings each group together.
    piece_totals,  # (outer, windows, inner), and likewise `chunk_totals`.
    chunk_totals,
    out,
    keys,
    outer,  # The input's three sizes, and then its three strides.
    length,
    inner,
    outer_stride,
    stride,
    inner_stride,
    groups,
    items,
    search_steps,  # For `_find_group`.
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
    VECTOR: tl.constexpr,  # The neighbouring lines that one load may take.
    PIECE: tl.constexpr,
    STEP: tl.constexpr,  # The rows of a group that are loaded at a time.
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    IDENTITY: tl.constexpr,
    IS_NORM: tl.constexpr,  # Whether the reduction is a 2-norm.
    GATHERS: tl.constexpr,  # Whether rows are looked up in `order`.
    STORE: tl.constexpr,  # The function that writes a group's result, such as `store_group`.
    STORE_OPTIONS: tl.constexpr,
    PDL: tl.constexpr,  # Programmatic dependent launch: whether it may start before the previous kernel ends.
):
    """Runs one stage. Its `items` are groups in the stage GROUPS, and windows in the other two.

    A *band* is WIDTH neighbouring lines, a *task* is one item in one band, and a program takes HEIGHT
    tasks. `keys` and the integers that start with `out_` say where the results go, and only STORE reads them.
    """
    # The first stage to run waits for the previous kernel. The later ones start early, and wait only before
    # they read an earlier stage's totals. If `length < PIECE`, GROUPS is the only stage, so it waits here.
    begin_launch(0 if STAGE == PIECES else length >= PIECE, PDL)
    CHUNK_PIECES: tl.constexpr = _CHUNK // PIECE
    length, groups, inner = tl.cast(length, tl.int64), tl.cast(groups, tl.int64), aligned(inner, VECTOR)
    task = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    bands_per_row = tl.maximum(tl.cdiv(inner, WIDTH), 1)
    item, outer_index = task % items, task // items // bands_per_row
    column = task // items % bands_per_row * WIDTH + tl.arange(0, WIDTH)[None, :]
    line_mask = (column < inner) & (outer_index < outer)
    lines = (
        input
        + aligned(outer_index * outer_stride, VECTOR)
        + (column * inner_stride if WIDTH == 1 else column)
    )
    piece_totals += outer_index * (length // PIECE) * inner + column
    chunk_totals += outer_index * (length // _CHUNK) * inner + column
    identity = tl.full((HEIGHT, WIDTH), IDENTITY, piece_totals.dtype.element_ty)

    WINDOW: tl.constexpr = PIECE if STAGE == PIECES else _CHUNK
    window_last = item * WINDOW + WINDOW - 1
    group = item if STAGE == GROUPS else _find_group(offsets, groups, window_last, search_steps)
    start, end = tl.load(offsets + group), tl.load(offsets + tl.minimum(group + 1, groups))
    if STAGE == GROUPS:
        in_order = (start >= 0) & (start <= end) & (end <= length)
        tl.device_assert(in_order, "redux: offsets decrease, or leave the input")
        if GATHERS:
            covers_all_rows = (tl.load(offsets) == 0) & (tl.load(offsets + groups) == length)
            tl.device_assert(covers_all_rows, "redux::group_reduce: an index is out of bounds")
    # Whatever the offsets hold, no address leaves a tensor.
    start = tl.minimum(tl.maximum(start, 0), length)
    end = tl.minimum(tl.maximum(end, start), length)

    if STAGE == GROUPS:
        # A group is its complete chunks, then some complete pieces, then fewer than PIECE leftover rows.
        # Reduce the leftover rows first.
        group_length = end - start
        count = (group_length % PIECE).to(tl.int32)
        rows = lines, aligned(stride, VECTOR), order, end - count, line_mask
        total = _tree(rows, count, identity, tl.max(count), identity, PIECE, STEP, LIFT, COMBINE, GATHERS)
        count = (group_length % _CHUNK // PIECE).to(tl.int32)
        if tl.max(group_length) >= PIECE:
            # Then reduce the pieces after the last complete chunk, with the leftover total as the last leaf.
            # Totals need no LIFT and no `order`, so `widen` and False take the places of LIFT and GATHERS.
            wait_for_previous(PDL)
            pieces = piece_totals, inner, order, (end - group_length % _CHUNK) // PIECE, line_mask
            longest = tl.max(count) + 1
            total = _tree(pieces, count, total, longest, identity, CHUNK_PIECES, STEP, widen, COMBINE, False)
            # Combine the complete chunks from left to right, and the incomplete one last.
            folded, complete_chunks = identity, group_length // _CHUNK
            for first_chunk in range(0, tl.max(complete_chunks), _FOLD_LOADS):
                for load in tl.static_range(_FOLD_LOADS):
                    chunks = chunk_totals, inner, order, start // _CHUNK, line_mask
                    chunk = _load(
                        chunks, first_chunk + load, complete_chunks, identity, identity, widen, False
                    )
                    folded = COMBINE(folded, chunk)
            total = COMBINE(folded, total)
        total = FINISH(COMBINE(identity, total), group_length)
        if IS_NORM:  # The norm of one element is its absolute value, even where its square is out of range.
            only_row = _load(rows, 0, (group_length == 1).to(tl.int32), identity, identity, widen, GATHERS)
            total = tl.where(group_length == 1, tl.abs(only_row), total)
        strides = out_outer_line_stride, out_inner_line_stride, out_stride, out_outer_stride, out_inner_stride
        result = total, group_length, group, outer_index, column, line_mask & (group < groups)
        STORE(out, result, (keys, out_size, out_inner, strides), VECTOR, STORE_OPTIONS)
    else:
        # This is the first row of the piece or the chunk that holds the window's last row.
        first = window_last - (window_last - start) % WINDOW
        is_complete = (start <= window_last) & (first + WINDOW <= end)
        if STAGE == PIECES:
            rows = lines, aligned(stride, VECTOR), order, first, line_mask
            count = tl.where(is_complete, PIECE, 0)
            total = _tree(rows, count, identity, tl.max(count), identity, PIECE, STEP, LIFT, COMBINE, GATHERS)
            tl.store(piece_totals + item * inner, total, line_mask & is_complete)
        else:
            wait_for_previous(PDL)
            pieces = piece_totals, inner, order, first // PIECE, line_mask
            count = tl.where(is_complete, CHUNK_PIECES, 0)
            longest = tl.max(count)
            total = _tree(
                pieces, count, identity, longest, identity, CHUNK_PIECES, STEP, widen, COMBINE, False
            )
            tl.store(chunk_totals + item * inner, total, line_mask & is_complete)
