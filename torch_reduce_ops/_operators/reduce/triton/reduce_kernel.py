"""The one kernel that reads a reduction's input. Its compile-time arguments make each strategy."""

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
    row_pointers,
    inside,
    start,
    end,
    source,
    LIFT: tl.constexpr,
    COMBINE: tl.constexpr,
    ORDERED: tl.constexpr,
    INDEXED: tl.constexpr,
    ACC: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
    RUNS: tl.constexpr,
    FLAT: tl.constexpr,
):
    step, run_length, run_stride, fill = source
    places = tl.arange(0, WIDTH)[None, :] * UNROLL
    if RUNS:
        offsets = (start + places) // run_length * run_stride + (start + places) % run_length
    else:
        offsets = (start + places) * step
    left = tl.minimum(end - start, WIDTH * UNROLL).to(tl.int32)
    pointers, inside = row_pointers[:, None] + offsets, inside[:, None]
    tile: tl.constexpr = pointers.shape
    if FLAT:
        flat: tl.constexpr = tile[0] * tile[1]
        pointers = tl.reshape(pointers, flat)
        places, inside = (
            tl.reshape(tl.broadcast_to(places, tile), flat),
            tl.reshape(tl.broadcast_to(inside, tile), flat),
        )
        fill = tl.reshape(fill, (1,))
    values, indices = load_unrolled(
        pointers, step, places, left, inside, fill, 0, UNROLL, LIFT, COMBINE, INDEXED, ACC
    )
    values, indices = tl.reshape(values, tile), tl.reshape(indices, tile)
    total, index = reduce_tile(values, indices, COMBINE, ORDERED, INDEXED)
    return total, start + index


@triton.jit
def reduce_kernel(
    input,
    out,
    partials,
    partial_indices,
    rows,
    inner,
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
    first_split,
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
    LOOPED: tl.constexpr,
    ALONG: tl.constexpr,
    ACROSS: tl.constexpr,
    OUTERS: tl.constexpr,
    RUNS: tl.constexpr,
    DENSE_OUT: tl.constexpr,
):
    """A program takes one split of ROWS rows, in spans of WIDTH threads that each take UNROLL.

    If memory is contiguous along the rows or across them, ALONG or ACROSS is the number of elements
    that sizes and strides are a multiple of; else it is 0.
    """
    ACC: tl.constexpr = partials.dtype.element_ty
    ELEMENT: tl.constexpr = input.dtype.element_ty
    SPAN: tl.constexpr = WIDTH * UNROLL
    reduce_stride = tl.cast(reduce_stride, tl.int64)  # The interpreter passes it in 32 bits if it fits.
    # Triton lays threads along the contiguous dim. Where it sees none, a flat tile lays them along the rows.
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
    inside = row < rows
    if OUTERS:
        row_pointers = input + (row // inner * outer_stride + row % inner * inner_stride)
    else:
        row_pointers = input + row * inner_stride
    start = split * split_length
    end = tl.minimum(start + split_length, length)
    total = tl.full((ROWS,), IDENTITY, ACC)
    fill = narrow(tl.full((1, 1), IDENTITY, tl.float32 if ELEMENT.is_floating() else ACC), ELEMENT)
    if ELEMENT.is_int() and ELEMENT.primitive_bitwidth < 32:
        # Adds zero. Triton packs a negative constant wrongly into the words of a masked vector load.
        fill += tl.cast(length < 0, ELEMENT)
    index = tl.zeros((ROWS,), tl.int64) + start
    source = (reduce_stride, run_length, run_stride, fill)
    begin_launch(first_split, PDL)

    if not LOOPED:
        subtree, index = _reduce_span(
            row_pointers,
            inside,
            start,
            end,
            source,
            LIFT,
            COMBINE,
            ORDERED,
            INDEXED,
            ACC,
            WIDTH,
            UNROLL,
            RUNS,
            FLAT,
        )
        total = COMBINE(total, subtree) if ORDERED else subtree
    elif ORDERED:
        slots = tl.arange(0, _CHUNK // SPAN)[None, :]
        while start < end:
            subtrees = tl.full((ROWS, _CHUNK // SPAN), IDENTITY, ACC)
            slot = 0
            while (slot < _CHUNK // SPAN) & (start < end):
                subtree, _ = _reduce_span(
                    row_pointers,
                    inside,
                    start,
                    end,
                    source,
                    LIFT,
                    COMBINE,
                    True,
                    False,
                    ACC,
                    WIDTH,
                    UNROLL,
                    RUNS,
                    FLAT,
                )
                subtrees = tl.where(slots == slot, subtree[:, None], subtrees)
                slot += 1
                start += SPAN
            total = COMBINE(total, reduce_tile(subtrees, slots, COMBINE, True, False)[0])
    else:
        while start < end:
            subtree, place = _reduce_span(
                row_pointers,
                inside,
                start,
                end,
                source,
                LIFT,
                COMBINE,
                False,
                INDEXED,
                ACC,
                WIDTH,
                UNROLL,
                RUNS,
                FLAT,
            )
            total, index = combine(total, index, subtree, place, COMBINE, INDEXED)
            start += SPAN

    if splits > 1:
        tl.store(partials + row * splits + split, total, inside)
        if INDEXED:
            tl.store(partial_indices + row * splits + split, index, inside)
    else:
        offsets = row if DENSE_OUT else row // inner * out_outer_stride + row % inner * out_inner_stride
        store_result(out + offsets, total, index, length, inside, FINISH, INDEXED)
