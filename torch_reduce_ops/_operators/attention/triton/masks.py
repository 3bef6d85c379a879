"""The small kernels that read a mask before attention's large kernels run.

    span_kernel         finds each query's span, which is its first and last visible key (spans.py)
    order_kernel        orders the queries so that those which can share blocks of keys are neighbours
    run_kernel          for the backward pass, finds where the sequences that the mask packs begin
    query_range_kernel  for the backward pass, finds which queries see each tile of keys

A *matrix* is one of the mask's distinct (queries, keys) parts. A mask that is broadcast over the batch or the
heads has fewer, and so is read only once.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import INTERPRETED

from ..problem import HIGHEST_HIDING_ENTRY
from .arithmetic import HIDDEN
from .spans import decode, keys_in_window, load_spans

_HIGHEST_HIDING_ENTRY = tl.constexpr(HIGHEST_HIDING_ENTRY)
_WIDTH = tl.constexpr(1024)  # How many spans a loop reads at a time.


@triton.jit
def _scan_rows(rows, column_stride, first, end, highest_hiding, WIDTH: tl.constexpr):
    """Reads the mask's rows in [first, end). Returns three fields of their spans, and their maxima."""
    zeros = tl.zeros((rows.shape[0], WIDTH), tl.int32)
    firsts, ends, plain_counts, maxima = zeros + end[:, None], zeros, zeros, zeros + HIDDEN
    for begin in range(tl.min(first), tl.max(end), WIDTH):
        key = begin + tl.arange(0, WIDTH)[None, :]
        is_inside = (key >= first[:, None]) & (key < end[:, None])
        entries = tl.load(rows[:, None] + key.to(tl.int64) * column_stride, is_inside, 0)
        seen, added = decode(entries, highest_hiding[:, None])
        seen &= is_inside
        firsts, ends = tl.where(seen, tl.minimum(firsts, key), firsts), tl.where(seen, key + 1, ends)
        plain_counts += (seen & (added == 0)).to(tl.int32)
        maxima = tl.where(is_inside & (added > maxima), added, maxima)
    first, end = tl.maximum(tl.min(firsts, 1), 0), tl.max(ends, 1)
    # A span is plain if all of its keys were counted as seen with nothing added.
    return first, end, tl.sum(plain_counts, 1) >= end - first, tl.max(maxima, 1)


@triton.jit
def span_kernel(
    mask,
    spans,
    mask_heads,  # 1 if all heads share the mask.
    queries,
    keys,
    window,
    mask_strides,
    mask_column_stride,
    HEIGHT: tl.constexpr,  # A program's threads share the columns of this many rows,
    WIDTH: tl.constexpr,  # and read this many columns at a time.
    LOWEST: tl.constexpr,  # The lowest finite value of a float mask's dtype.
    PDL: tl.constexpr,
):
    """Writes the four fields of a Span for every row of the mask."""
    tiles = tl.cdiv(queries, HEIGHT)
    matrix, query = (
        (tl.program_id(0) // tiles).to(tl.int64),
        tl.program_id(0) % tiles * HEIGHT + tl.arange(0, HEIGHT),
    )
    rows = mask + matrix // mask_heads * mask_strides.batch + matrix % mask_heads * mask_strides.head
    rows += query.to(tl.int64) * mask_strides.row
    window_first, window_end = keys_in_window(query, queries, keys, window)
    window_end = tl.where(query < queries, window_end, 0)
    begin_launch(0, PDL)

    highest_hiding = tl.full((HEIGHT,), _HIGHEST_HIDING_ENTRY, tl.float32)
    first, end, is_plain, largest = _scan_rows(
        rows, mask_column_stride, window_first, window_end, highest_hiding, WIDTH
    )
    if mask.dtype.element_ty != tl.uint8:
        # An entry hides its key only if it is also at most twice the row's largest. That rarely matters.
        highest_hiding = tl.maximum(tl.minimum(highest_hiding, 2 * largest), LOWEST)
        if tl.max(((highest_hiding < _HIGHEST_HIDING_ENTRY) & (largest > LOWEST)).to(tl.int32)) > 0:
            first, end, is_plain, largest = _scan_rows(
                rows, mask_column_stride, window_first, window_end, highest_hiding, WIDTH
            )
    fields = first, end, is_plain.to(tl.int32), highest_hiding.to(tl.int32, bitcast=True)
    for field in tl.static_range(4):
        tl.store(spans + 4 * (matrix * queries + query) + field, fields[field], query < queries)


@triton.jit
def _phases(spans, query, queries, phases):
    """Returns each query's first key modulo `phases`, or `phases` past the last query."""
    return tl.where(query < queries, load_spans(spans, query, query < queries).first % phases, phases)


@triton.jit
def order_kernel(spans, query_order, queries, phases, PDL: tl.constexpr):
    """Sorts a matrix's queries stably by their *phase*, which is their first key modulo `phases`.

    Each program writes the queries of one phase, after it has counted those of the lower phases.
    """
    matrix, phase = (tl.program_id(0) // phases).to(tl.int64), tl.program_id(0) % phases
    spans, query_order = spans + matrix * 4 * queries, query_order + matrix * queries
    begin_launch(0, PDL)
    earlier = tl.zeros((_WIDTH,), tl.int32)
    for begin in range(0, queries, _WIDTH):
        earlier += (_phases(spans, begin + tl.arange(0, _WIDTH), queries, phases) < phase).to(tl.int32)
    position = tl.sum(earlier)
    for begin in range(0, queries, _WIDTH):
        query = begin + tl.arange(0, _WIDTH)
        is_own = (_phases(spans, query, queries, phases) == phase).to(tl.int32)
        tl.store(query_order + position + tl.cumsum(is_own, 0) - 1, query, is_own != 0)
        position += tl.sum(is_own)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _running_max(values):
    if INTERPRETED:  # Its general scan takes one element at a time.
        positions = tl.arange(0, values.shape[0])
        return tl.max(tl.where(positions[None, :] <= positions[:, None], values[None, :], 0), 1)
    else:
        return tl.associative_scan(values, 0, _larger)


@triton.jit
def run_kernel(spans, runs, queries, PDL: tl.constexpr):
    """Cuts a matrix's queries into *runs*. A query starts one if its keys follow those of all before it.

    A matrix has `2 * queries + 1` numbers in `runs`: each query's run, and then each run's first query, which
    are followed by `queries`.
    """
    matrix = tl.program_id(0).to(tl.int64)
    spans, runs = spans + matrix * 4 * queries, runs + matrix * (2 * queries + 1)
    begin_launch(0, PDL)
    run_count, keys_seen = queries * 0, queries * 0
    for begin in range(0, queries, _WIDTH):
        query = begin + tl.arange(0, _WIDTH)
        span = load_spans(spans, query, query < queries)
        previous_end = load_spans(spans, query - 1, (query > 0) & (query < queries)).end
        starts_a_run = (span.first < span.end) & (
            span.first >= tl.maximum(_running_max(previous_end), keys_seen)
        )
        run = run_count + tl.cumsum(starts_a_run.to(tl.int32), 0) - 1
        tl.store(runs + query, run, query < queries)
        tl.store(runs + queries + run, query, starts_a_run)
        run_count, keys_seen = tl.max(run) + 1, tl.maximum(keys_seen, tl.max(span.end))
    tl.store(runs + queries + run_count, queries)


@triton.jit
def query_range_kernel(spans, query_ranges, queries, keys, tile_height, PDL: tl.constexpr):
    """Writes the five fields of a QueryRange (spans.py), for one tile of keys of one matrix."""
    tiles = tl.cdiv(keys, tile_height)
    spans += (tl.program_id(0) // tiles).to(tl.int64) * 4 * queries
    key_begin = tl.program_id(0) % tiles * tile_height
    key_end = tl.minimum(key_begin + tile_height, keys)
    begin_launch(0, PDL)
    zeros = tl.zeros((_WIDTH,), tl.int32)
    begins, ends, plain_begins, plain_ends, plain_counts = (
        zeros + queries,
        zeros,
        zeros + queries,
        zeros,
        zeros,
    )
    reads_mask = zeros
    for start in range(0, queries, _WIDTH):
        query = start + tl.arange(0, _WIDTH)
        span = load_spans(spans, query, query < queries)
        sees_some = (span.first < key_end) & (key_begin < span.end)
        reads_mask |= (sees_some & ~span.is_plain).to(tl.int32)
        sees_all = span.is_plain & (span.first <= key_begin) & (key_end <= span.end)
        begins, ends = (
            tl.where(sees_some, tl.minimum(begins, query), begins),
            tl.where(sees_some, query + 1, ends),
        )
        plain_begins = tl.where(sees_all, tl.minimum(plain_begins, query), plain_begins)
        plain_ends, plain_counts = (
            tl.where(sees_all, query + 1, plain_ends),
            plain_counts + sees_all.to(tl.int32),
        )
    plain_begin, plain_end = tl.min(plain_begins), tl.max(plain_ends)
    # Masking can be skipped only if there is no gap between the queries that see all the keys.
    plain_end = tl.where(tl.sum(plain_counts) == plain_end - plain_begin, plain_end, 0)
    fields = tl.min(begins), tl.max(ends), plain_begin, plain_end, tl.max(reads_mask)
    for field in tl.static_range(5):
        tl.store(query_ranges + 5 * tl.program_id(0).to(tl.int64) + field, fields[field])
