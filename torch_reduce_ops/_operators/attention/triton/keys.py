"""The kernel over tiles of keys, for the gradients of keys and values. It takes the queries in order."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import whole
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import multiply

from .tiles import (
    SCAN,
    add_weighted,
    as_float,
    hide,
    in_units,
    load_rows,
    products,
    read_spans,
    store_rows,
    weight_of,
)


@triton.jit
def _queries_that_see(spans, begin, stop, queries, keys, reach, STEP: tl.constexpr, MASKED: tl.constexpr):
    """For keys [begin, stop): queries [low, high), of which those from `middle` on see them all plainly.

    Tensor cores add sixteen queries at a time. Steps are counted from the first query that sees any key,
    so that padding before it changes no bit.
    """
    if MASKED:
        zeros = tl.zeros((SCAN,), tl.int32)
        origins, lows, highs, plains, counts = zeros + queries, zeros + queries, zeros, zeros + queries, zeros
        for at in range(0, queries, SCAN):
            rows = at + tl.arange(0, SCAN)
            first, end, plain = read_spans(spans, rows, rows < queries, keys, reach, MASKED)
            meets, covers = (first < stop) & (begin < end), plain & (first <= begin) & (stop <= end)
            origins = tl.minimum(origins, tl.where(first < end, rows, queries))
            lows, highs = tl.minimum(lows, tl.where(meets, rows, queries)), tl.where(meets, rows + 1, highs)
            plains, counts = tl.minimum(plains, tl.where(covers, rows, queries)), counts + covers.to(tl.int32)
        low, high, middle = tl.min(lows), tl.max(highs), tl.min(plains)
        middle = tl.where(tl.sum(counts) == high - middle, middle, high)
        low -= (low - tl.min(origins)) % STEP
    else:
        low, high, middle = tl.maximum(begin + 1 - reach, 0) // STEP * STEP, queries, stop - reach
    return low, low + tl.cdiv(tl.maximum(middle - low, 0), STEP) * STEP, high


@triton.jit
def _take_queries(
    state,
    held,
    source,
    masking,
    low,
    high,
    STEP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    AT_EDGE: tl.constexpr,
    MASKED: tl.constexpr,
    FAST: tl.constexpr,
):
    of_keys, of_values = state
    k, v, scale = held
    query, query_row, grad, grad_row, statistics, queries = source
    places, spans, keys, reach, mask_columns, mask_row = masking
    steps = tl.arange(0, STEP)
    query_rows, grad_rows = (
        query + low * query_row + steps * query_row,
        grad + low * grad_row + steps * grad_row,
    )
    for begin in range(low, high, STEP):
        rows = begin + steps
        present = rows < high
        q = load_rows(query_rows, present, HEAD_SIZE, k.shape[1])
        g = load_rows(grad_rows, present, VALUE_SIZE, v.shape[1])
        shift, share = (
            tl.load(statistics + rows, present, 0.0),
            tl.load(statistics + queries + rows, present, 0.0),
        )
        offset = tl.load(statistics + queries + queries + rows, present, 0.0)
        scores = multiply(products(k, q), scale[:, None])
        if AT_EDGE:
            first, end, plain = read_spans(spans, rows, present, keys, reach, MASKED)
            entries = mask_columns[:, None] + rows.to(tl.int64)[None, :] * mask_row
            scores = hide(
                scores, places[:, None], first[None, :], end[None, :], plain[None, :], entries, MASKED, FAST
            )
        weights = weight_of(scores - shift[None, :], FAST) * share[None, :]
        of_values = add_weighted(of_values, weights, g, FAST)
        of_keys = add_weighted(of_keys, weights * (products(v, g) - offset[None, :]), q, FAST)
        query_rows, grad_rows = query_rows + STEP * query_row, grad_rows + STEP * grad_row
    return of_keys, of_values


@triton.jit
def key_kernel(
    key,
    value,
    query,
    mask,
    spans,
    grad,
    key_grad,
    value_grad,
    statistics,
    heads,
    group,
    queries,
    keys,
    reach,
    scale_bits,
    spans_batch,
    spans_head,
    mask_batch,
    mask_head,
    mask_row,
    mask_column,
    query_batch,
    query_head,
    query_row,
    key_batch,
    key_head,
    key_row,
    value_batch,
    value_head,
    value_row,
    grad_batch,
    grad_head,
    grad_row,
    key_grad_batch,
    key_grad_head,
    key_grad_row,
    value_grad_batch,
    value_grad_head,
    value_grad_row,
    HEIGHT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    MASKED: tl.constexpr,
    FAST: tl.constexpr,
    PDL: tl.constexpr,
    STEP: tl.constexpr,
):
    heads, group = tl.cast(heads, tl.int32), tl.cast(group, tl.int32)
    queries, keys, reach = tl.cast(queries, tl.int32), tl.cast(keys, tl.int32), tl.cast(reach, tl.int32)
    tiles = tl.cdiv(keys, HEIGHT)
    matrix, begin = tl.program_id(0) // tiles, tl.program_id(0) % tiles * HEIGHT
    batch, shared_head = (matrix // (heads // group)).to(tl.int64), (matrix % (heads // group)).to(tl.int64)
    places = begin + tl.arange(0, HEIGHT)
    present, index = places < keys, places.to(tl.int64)
    begin_launch(0, PDL)
    key += whole(batch * key_batch + shared_head * key_head + index * key_row, VECTOR)
    value += whole(batch * value_batch + shared_head * value_head + index * value_row, VECTOR)
    k, v = load_rows(key, present, HEAD_SIZE, HEAD_WIDTH), load_rows(value, present, VALUE_SIZE, VALUE_WIDTH)
    scale = tl.zeros((HEIGHT,), tl.float32) + as_float(scale_bits)
    held = k, v, in_units(scale, FAST)

    of_keys, of_values = (
        tl.zeros((HEIGHT, HEAD_WIDTH), tl.float32),
        tl.zeros((HEIGHT, VALUE_WIDTH), tl.float32),
    )
    for member in range(group):
        head = shared_head * group + member
        own_spans = spans + batch * spans_batch + head * spans_head
        stop = tl.minimum(begin + HEIGHT, keys)
        low, middle, high = _queries_that_see(own_spans, begin, stop, queries, keys, reach, STEP, MASKED)
        source = (
            query + whole(batch * query_batch + head * query_head, VECTOR),
            whole(query_row, VECTOR),
            grad + whole(batch * grad_batch + head * grad_head, VECTOR),
            whole(grad_row, VECTOR),
            statistics + (batch * heads + head) * 3 * queries,
            queries,
        )
        mask_columns = mask + batch * mask_batch + head * mask_head + index * mask_column
        masking, edge = (places, own_spans, keys, reach, mask_columns, mask_row), tl.minimum(middle, high)
        state = _take_queries(
            (of_keys, of_values),
            held,
            source,
            masking,
            low,
            edge,
            STEP,
            HEAD_SIZE,
            VALUE_SIZE,
            True,
            MASKED,
            FAST,
        )
        of_keys, of_values = _take_queries(
            state, held, source, masking, middle, high, STEP, HEAD_SIZE, VALUE_SIZE, False, MASKED, FAST
        )

    key_grad += whole(batch * key_grad_batch + shared_head * key_grad_head + index * key_grad_row, VECTOR)
    value_grad += whole(
        batch * value_grad_batch + shared_head * value_grad_head + index * value_grad_row, VECTOR
    )
    store_rows(key_grad, present, multiply(of_keys, scale[:, None]), HEAD_SIZE)
    store_rows(value_grad, present, of_values, VALUE_SIZE)
