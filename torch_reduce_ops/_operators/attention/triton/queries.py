"""The kernel over tiles of queries: attention's result or, backward, the queries' gradient."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import whole
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import multiply, widen
from torch_reduce_ops._backends.triton.trees import sum_rows

from .tiles import (
    HIDDEN,
    KEY_BLOCK,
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
def _block_sum(terms):
    """Neighbours, then halves. `tl.sum` of a whole row would add in an order that depends on the tile."""
    terms = tl.sum(tl.reshape(terms, (terms.shape[0], KEY_BLOCK // 2, 2)), 2)
    for _ in tl.static_range(4):
        terms = tl.sum(tl.reshape(terms, (terms.shape[0], 2, terms.shape[1] // 2)), 1)
    return tl.sum(terms, 1)


@triton.jit
def _block(
    source, begin, high, SIZE: tl.constexpr, WIDTH: tl.constexpr, VECTOR: tl.constexpr, TMA: tl.constexpr
):
    """Of one head's keys or values. Those from `high` on are hidden, so they may be zeros or not."""
    tensor, batch, head, column, batch_stride, head_stride, row_stride = source
    if TMA:
        return tl.reshape(tensor.load([batch, head, begin, column]), (KEY_BLOCK, WIDTH))
    else:
        start = whole(batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride + column, VECTOR)
        steps, row_stride = tl.arange(0, KEY_BLOCK), whole(row_stride, VECTOR)
        rows = tensor + start + begin * row_stride + steps * row_stride
        return load_rows(rows, begin + steps < high, SIZE, WIDTH)


@triton.jit
def _range_of_keys(spans, first, end, plain, present, queries, keys, reach):
    """Under a mask: where the first block starts, up to where all queries see all plainly, and the end."""
    firsts = tl.zeros((SCAN,), tl.int32) + keys
    for begin in range(0, queries, SCAN):
        others = begin + tl.arange(0, SCAN)
        firsts = tl.minimum(firsts, read_spans(spans, others, others < queries, keys, reach, True)[0])
    low = tl.min(first)
    low -= (low - tl.min(firsts)) % KEY_BLOCK
    return low, tl.min(tl.where(present, tl.where(plain & (first <= low), end, 0), keys)), tl.max(end)


@triton.jit
def query_kernel(
    key,
    value,
    query,
    mask,
    spans,
    out,
    grad,
    query_grad,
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
    out_batch,
    out_head,
    out_row,
    query_grad_batch,
    query_grad_head,
    query_grad_row,
    HEIGHT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    MASKED: tl.constexpr,
    FAST: tl.constexpr,
    PDL: tl.constexpr,
    PACKED: tl.constexpr,
    PARTS: tl.constexpr,
    TMA: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """A tile's rows go through PACKED heads, which read the same keys, and then to the next query.

    PARTS programs may share a tile. Each then takes all the scores, and VALUE_SIZE of the values' columns.
    """
    heads, group = tl.cast(heads, tl.int32), tl.cast(group, tl.int32)
    queries, keys, reach = tl.cast(queries, tl.int32), tl.cast(keys, tl.int32), tl.cast(reach, tl.int32)
    tiles, task = tl.cdiv(queries * PACKED, HEIGHT), tl.program_id(0) // PARTS
    # The last tiles of a causal head are the longest, so they come first.
    matrix, top_row = task // tiles, (tiles - 1 - task % tiles) * HEIGHT
    sequence, first_head = matrix // (heads // PACKED), matrix % (heads // PACKED) * PACKED
    rows, column = top_row + tl.arange(0, HEIGHT), tl.program_id(0) % PARTS * VALUE_SIZE
    present, batch = rows // PACKED < queries, sequence.to(tl.int64)
    index, head = (rows // PACKED).to(tl.int64), (first_head + rows % PACKED).to(tl.int64)
    begin_launch(0, PDL)

    spans += batch * spans_batch + first_head.to(tl.int64) * spans_head
    first, end, plain = read_spans(spans, rows // PACKED, present, keys, reach, MASKED)
    if MASKED:
        low, plain_end, high = _range_of_keys(spans, first, end, plain, present, queries, keys, reach)
    else:
        low, plain_end = 0, tl.minimum(top_row // PACKED + reach, keys)
        high = tl.minimum(tl.minimum((top_row + HEIGHT - 1) // PACKED, queries - 1) + reach, keys)

    query += whole(batch * query_batch + head * query_head + index * query_row, VECTOR)
    q, zeros = load_rows(query, present, HEAD_SIZE, HEAD_WIDTH), tl.zeros((HEIGHT,), tl.float32)
    out += whole(batch * out_batch + head * out_head + index * out_row + column, VECTOR)
    scale = zeros + as_float(scale_bits)
    if BACKWARD:
        grad += whole(batch * grad_batch + head * grad_head + index * grad_row, VECTOR)
        g = load_rows(grad, present, VALUE_SIZE, VALUE_WIDTH)
        result = load_rows(out, present, VALUE_SIZE, VALUE_WIDTH)
        offset = sum_rows(multiply(widen(g, tl.float32), widen(result, tl.float32))) + 0.0
    own_keys = key, sequence, first_head // group, 0, key_batch, key_head, key_row
    own_values = value, sequence, first_head // group, column, value_batch, value_head, value_row
    mask += batch * mask_batch + head * mask_head + index * mask_row

    top, total, factor = zeros + HIDDEN, zeros, in_units(scale, FAST)
    sums = tl.zeros((HEIGHT, HEAD_WIDTH if BACKWARD else VALUE_WIDTH), tl.float32)
    # If the loop might not run, ptxas serializes wgmma.
    for block in range(tl.maximum(tl.cdiv(high - low, KEY_BLOCK), 1)):
        begin = low + block * KEY_BLOCK
        k = _block(own_keys, begin, high, HEAD_SIZE, HEAD_WIDTH, VECTOR, TMA)
        scores = multiply(products(q, k), factor[:, None])
        if begin + KEY_BLOCK > plain_end:
            places = begin + tl.arange(0, KEY_BLOCK)[None, :]
            entries = mask[:, None] + places.to(tl.int64) * mask_column
            scores = hide(scores, places, first[:, None], end[:, None], plain[:, None], entries, MASKED, FAST)
        before, top = top, tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(top == HIDDEN, 0.0, top)
        fading, weights = weight_of(before - shift, FAST), weight_of(scores - shift[:, None], FAST)
        total = multiply(total, fading) + _block_sum(weights)
        v = _block(own_values, begin, high, VALUE_SIZE, VALUE_WIDTH, VECTOR, TMA)
        if BACKWARD:
            sums = add_weighted(sums * fading[:, None], weights * (products(g, v) - offset[:, None]), k, FAST)
        else:
            sums = add_weighted(sums * fading[:, None], weights, v, FAST)

    share = tl.where(total == 0, 0.0, tl.div_rn(zeros + 1.0, total))
    if BACKWARD:
        query_grad += whole(
            batch * query_grad_batch + head * query_grad_head + index * query_grad_row, VECTOR
        )
        store_rows(query_grad, present, multiply(sums * share[:, None], scale[:, None]), HEAD_SIZE)
        statistics += (batch * heads + head) * 3 * queries + index
        tl.store(statistics, tl.where(top == HIDDEN, 0.0, top), present)
        tl.store(statistics + queries, share, present)
        tl.store(statistics + queries + queries, offset, present)
    else:
        store_rows(out, present, multiply(sums, share[:, None]), VALUE_SIZE)
