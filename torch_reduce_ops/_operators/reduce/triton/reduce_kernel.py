"""The one Triton kernel that reads a reduction's input. strategies.py chooses its compile-time arguments.

A *row* is the elements that are reduced to one result, and a *split* is the part of a row that one program
(thread block) takes. A program reduces one split of ROWS rows. It reads them one *span* at a time, as a tile
of ROWS x WIDTH positions that each stand for UNROLL neighbouring elements. With WIDTH = 4 and UNROLL = 2:

    element of the span   0 1 | 2 3 | 4 5 | 6 7
    position in the tile   0  |  1  |  2  |  3

If a row has only one split, the program writes its result. Otherwise it writes a *partial* total, for
fold_kernel.py.

LIFT maps each element (by squaring it, for example), COMBINE joins two values, and FINISH maps the total.
ORDERED is set for a float sum or product, which must add each *chunk* of 8192 elements as a binary tree, and
then the chunks from left to right. INDEXED is set for argmax and argmin.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import narrow
from torch_reduce_ops._backends.triton.trees import combine, load_unrolled, reduce_tile, store_result
from torch_reduce_ops._core.recipe import CHUNK

_CHUNK = tl.constexpr(CHUNK)


@triton.jit
def _reduce_span(
    source,
    start,
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    ORDERED: tl.constexpr,
    INDEXED: tl.constexpr,
    ACC: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
    HAS_RUNS: tl.constexpr,
    FLAT: tl.constexpr,
):
    """Returns each row's total over the span from element `start` on, and the index of its extreme."""
    row_pointers, row_mask, end, stride, run_length, run_stride, padding = source
    positions = tl.arange(0, WIDTH)[None, :] * UNROLL
    if HAS_RUNS:
        offsets = (start + positions) // run_length * run_stride + (start + positions) % run_length
    else:
        offsets = (start + positions) * stride
    remaining = tl.minimum(end - start, WIDTH * UNROLL).to(tl.int32)
    pointers, mask = row_pointers[:, None] + offsets, row_mask[:, None]
    tile: tl.constexpr = pointers.shape
    if FLAT:
        size: tl.constexpr = tile[0] * tile[1]
        pointers = tl.reshape(pointers, size)
        positions = tl.reshape(tl.broadcast_to(positions, tile), size)
        mask = tl.reshape(tl.broadcast_to(mask, tile), size)
        padding = tl.reshape(padding, (1,))
    values, indices = load_unrolled(
        pointers, stride, positions, remaining, mask, padding, 0, UNROLL, LIFT, COMBINE, INDEXED, ACC
    )
    total, index = reduce_tile(tl.reshape(values, tile), tl.reshape(indices, tile), COMBINE, ORDERED, INDEXED)
    return total, start + index


@triton.jit
def reduce_kernel(
    input,
    out,
    partials,  # A contiguous [row][split] of accumulators.
    partial_indices,  # The same for the indices of argmax and argmin.
    rows,
    inner,  # From here to `run_stride` are the fields of a Geometry (../problem.py).
    length,
    outer_stride,
    inner_stride,
    reduce_stride,
    out_outer_stride,
    out_inner_stride,
    run_length,
    run_stride,
    split_length,
    splits,
    first_split,  # The first split that this launch takes. A very long row takes several launches.
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    ORDERED: tl.constexpr,
    INDEXED: tl.constexpr,
    IDENTITY: tl.constexpr,
    PDL: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
    LOOPED: tl.constexpr,  # Whether a split may be longer than a span.
    # The elements per load if memory is contiguous along the rows, and otherwise 0. Lengths and the other
    # strides are multiples of it.
    ALONG: tl.constexpr,
    ACROSS: tl.constexpr,  # Likewise, if memory is contiguous from each row to the next.
    HAS_OUTER: tl.constexpr,  # Whether there are two kept dims.
    HAS_RUNS: tl.constexpr,  # Whether a row is made of several contiguous runs.
    DENSE_OUT: tl.constexpr,  # Whether the result of row r goes to out[r].
):
    ACC: tl.constexpr = partials.dtype.element_ty
    ELEMENT: tl.constexpr = input.dtype.element_ty
    SPAN: tl.constexpr = WIDTH * UNROLL
    reduce_stride = tl.cast(reduce_stride, tl.int64)  # The interpreter passes it in 32 bits if it fits.
    # Triton assigns neighbouring threads along the dim that it can prove contiguous. With loads of single
    # elements it finds none, so the tile is flattened to make neighbouring threads follow a row.
    FLAT: tl.constexpr = ALONG == 1 and ROWS > 1 and WIDTH > 1
    # Rounding changes no value here. It tells the compiler how wide a load may be.
    if ALONG:
        reduce_stride = 1
        length, split_length = length // ALONG * ALONG, split_length // ALONG * ALONG
        outer_stride, inner_stride = outer_stride // ALONG * ALONG, inner_stride // ALONG * ALONG
        run_length, run_stride = run_length // ALONG * ALONG, run_stride // ALONG * ALONG
    if ACROSS:
        inner_stride = 1
        rows, inner = rows // ACROSS * ACROSS, inner // ACROSS * ACROSS
        outer_stride, reduce_stride = outer_stride // ACROSS * ACROSS, reduce_stride // ACROSS * ACROSS

    program = tl.program_id(0)
    programs_per_split = tl.cast(tl.cdiv(rows, ROWS), tl.int32)
    split = (program // programs_per_split).to(tl.int64) + first_split
    row = (program % programs_per_split).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row_mask = row < rows
    if HAS_OUTER:
        row_pointers = input + (row // inner * outer_stride + row % inner * inner_stride)
    else:
        row_pointers = input + row * inner_stride
    start = split * split_length
    end = tl.minimum(start + split_length, length)
    total = tl.full((ROWS,), IDENTITY, ACC)
    padding = narrow(tl.full((1, 1), IDENTITY, tl.float32 if ELEMENT.is_floating() else ACC), ELEMENT)
    if ELEMENT.is_int() and ELEMENT.primitive_bitwidth < 32:
        # Triton packs a negative constant wrongly for a masked vector load. `length < 0` is always false, and
        # adding it hides the constant from the compiler.
        padding += tl.cast(length < 0, ELEMENT)
    index = tl.zeros((ROWS,), tl.int64) + start
    source = (row_pointers, row_mask, end, reduce_stride, run_length, run_stride, padding)
    # A launch with a nonzero `first_split` does not wait for the fold before it, whose results it does not
    # need.
    begin_launch(first_split, PDL)

    if not LOOPED:
        span_total, index = _reduce_span(
            source, start, LIFT, COMBINE, ORDERED, INDEXED, ACC, WIDTH, UNROLL, HAS_RUNS, FLAT
        )
        total = COMBINE(total, span_total) if ORDERED else span_total
    elif ORDERED:
        # The spans of a chunk are collected and combined as a tree. The chunks are then combined in turn.
        slots = tl.arange(0, _CHUNK // SPAN)[None, :]
        while start < end:
            span_totals = tl.full((ROWS, _CHUNK // SPAN), IDENTITY, ACC)
            slot = 0
            while (slot < _CHUNK // SPAN) & (start < end):
                span_total, _ = _reduce_span(
                    source, start, LIFT, COMBINE, ORDERED, INDEXED, ACC, WIDTH, UNROLL, HAS_RUNS, FLAT
                )
                span_totals = tl.where(slots == slot, span_total[:, None], span_totals)
                slot += 1
                start += SPAN
            total = COMBINE(total, reduce_tile(span_totals, slots, COMBINE, ORDERED, INDEXED)[0])
    else:
        while start < end:
            span_total, span_index = _reduce_span(
                source, start, LIFT, COMBINE, ORDERED, INDEXED, ACC, WIDTH, UNROLL, HAS_RUNS, FLAT
            )
            total, index = combine(total, index, span_total, span_index, COMBINE, INDEXED)
            start += SPAN

    if splits > 1:
        tl.store(partials + row * splits + split, total, row_mask)
        if INDEXED:
            tl.store(partial_indices + row * splits + split, index, row_mask)
    else:
        offsets = row if DENSE_OUT else row // inner * out_outer_stride + row % inner * out_inner_stride
        store_result(out + offsets, total, index, length, row_mask, FINISH, INDEXED)
