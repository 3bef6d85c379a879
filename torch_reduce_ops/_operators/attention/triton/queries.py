"""The kernel over tiles of queries: attention's result or, backward, the queries' gradient."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import whole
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
def _take_blocks(
    state,
    held,
    source,
    masking,
    low,
    high,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    AT_EDGE: tl.constexpr,
    MASKED: tl.constexpr,
    BACKWARD: tl.constexpr,
    FAST: tl.constexpr,
):
    """Takes keys [low, high) into an online softmax. Unless AT_EDGE, every query sees them all plainly."""
    top, total, sums = state
    q, grad, offset, scale = held
    key, key_row, value, value_row = source
    first, end, plain, mask_rows, mask_column = masking
    steps = tl.arange(0, KEY_BLOCK)
    key_rows, value_rows = key + low * key_row + steps * key_row, value + low * value_row + steps * value_row
    for begin in range(low, high, KEY_BLOCK):
        present = begin + steps < high if AT_EDGE else steps >= 0
        k = load_rows(key_rows, present, HEAD_SIZE, q.shape[1])
        scores = multiply(products(q, k), scale[:, None])
        if AT_EDGE:
            places = begin + steps[None, :]
            entries = mask_rows[:, None] + places.to(tl.int64) * mask_column
            scores = hide(scores, places, first[:, None], end[:, None], plain[:, None], entries, MASKED, FAST)
        before, top = top, tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(top == HIDDEN, 0.0, top)
        fading, weights = weight_of(before - shift, FAST), weight_of(scores - shift[:, None], FAST)
        total = multiply(total, fading) + _block_sum(weights)
        v = load_rows(value_rows, present, VALUE_SIZE, VALUE_WIDTH)
        if BACKWARD:
            sums = add_weighted(
                sums * fading[:, None], weights * (products(grad, v) - offset[:, None]), k, FAST
            )
        else:
            sums = add_weighted(sums * fading[:, None], weights, v, FAST)
        key_rows, value_rows = key_rows + KEY_BLOCK * key_row, value_rows + KEY_BLOCK * value_row
    return top, total, sums


@triton.jit
def query_kernel(
    query,
    key,
    value,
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
    packed,
    HEIGHT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    MASKED: tl.constexpr,
    FAST: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """A tile's rows go through `packed` heads, which read the same keys, and then to the next query."""
    heads, group, packed = tl.cast(heads, tl.int32), tl.cast(group, tl.int32), tl.cast(packed, tl.int32)
    queries, keys, reach = tl.cast(queries, tl.int32), tl.cast(keys, tl.int32), tl.cast(reach, tl.int32)
    tiles = tl.cdiv(queries * packed, HEIGHT)
    # The last tiles of a causal head are the longest, so they come first.
    matrix, tile = tl.program_id(0) // tiles, tiles - 1 - tl.program_id(0) % tiles
    batch, first_head = (matrix // (heads // packed)).to(tl.int64), matrix % (heads // packed) * packed
    rows = tile * HEIGHT + tl.arange(0, HEIGHT)
    present, shared_head = rows // packed < queries, (first_head // group).to(tl.int64)
    index, head = (rows // packed).to(tl.int64), (first_head + rows % packed).to(tl.int64)

    spans += batch * spans_batch + first_head.to(tl.int64) * spans_head
    first, end, plain = read_spans(spans, rows // packed, present, keys, reach, MASKED)
    low, high = tl.zeros_like(keys), tl.max(end)
    if MASKED:
        firsts = tl.zeros((SCAN,), tl.int32) + keys
        for begin in range(0, queries, SCAN):
            others = begin + tl.arange(0, SCAN)
            firsts = tl.minimum(firsts, read_spans(spans, others, others < queries, keys, reach, MASKED)[0])
        low = tl.min(first)
        low -= (low - tl.min(firsts)) % KEY_BLOCK
    plain_end = tl.min(tl.where(present, tl.where(plain & (first <= low), end, 0), keys))
    middle = low + tl.maximum(plain_end - low, 0) // KEY_BLOCK * KEY_BLOCK

    query += whole(batch * query_batch + head * query_head + index * query_row, VECTOR)
    out += whole(batch * out_batch + head * out_head + index * out_row, VECTOR)
    q, zeros = load_rows(query, present, HEAD_SIZE, HEAD_WIDTH), tl.zeros((HEIGHT,), tl.float32)
    scale = zeros + as_float(scale_bits)
    if BACKWARD:
        grad += whole(batch * grad_batch + head * grad_head + index * grad_row, VECTOR)
        g, result = (
            load_rows(grad, present, VALUE_SIZE, VALUE_WIDTH),
            load_rows(out, present, VALUE_SIZE, VALUE_WIDTH),
        )
        offset = sum_rows(multiply(widen(g, tl.float32), widen(result, tl.float32))) + 0.0
        held = q, g, offset, in_units(scale, FAST)
    else:
        held = q, zeros, zeros, in_units(scale, FAST)
    key += whole(batch * key_batch + shared_head * key_head, VECTOR)
    value += whole(batch * value_batch + shared_head * value_head, VECTOR)
    source = key, whole(key_row, VECTOR), value, whole(value_row, VECTOR)
    masking = first, end, plain, mask + batch * mask_batch + head * mask_head + index * mask_row, mask_column
    state = zeros + HIDDEN, zeros, tl.zeros((HEIGHT, HEAD_WIDTH if BACKWARD else VALUE_WIDTH), tl.float32)
    state = _take_blocks(
        state,
        held,
        source,
        masking,
        low,
        middle,
        HEAD_SIZE,
        VALUE_SIZE,
        VALUE_WIDTH,
        False,
        MASKED,
        BACKWARD,
        FAST,
    )
    top, total, sums = _take_blocks(
        state,
        held,
        source,
        masking,
        middle,
        high,
        HEAD_SIZE,
        VALUE_SIZE,
        VALUE_WIDTH,
        True,
        MASKED,
        BACKWARD,
        FAST,
    )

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
