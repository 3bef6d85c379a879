"""The kernel over tiles of keys, which computes the gradients of the keys and the values.

A program holds a tile of keys and their values. It walks the heads that share them, and each head's queries,
in ascending order, so it needs no atomics. `query_kernel` (queries.py) has stored three statistics per
query: `shift` (its largest score), `inverse_sum`, and `delta = grad . out`. From those this kernel computes

    weight      = exp(score - shift) * inverse_sum
    value_grad += weight * grad
    key_grad   += weight * (grad . value - delta) * query

and multiplies `key_grad` by the scale at the end. Its scores have a row per key, and a column per query.

A query's *span* (masks.py) is the range of keys outside which it sees none. A query is *plain* for a tile if
it sees all of the tile's keys, and the mask adds nothing to their scores. Such queries need no masking.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import multiply

from .arithmetic import (
    add_weighted,
    float_from_bits,
    in_score_units,
    load_rows,
    row_products,
    score_exp,
    store_rows,
)
from .masks import SCAN_WIDTH, apply_mask, read_spans


@triton.jit
def _query_range(
    spans, key_begin, key_end, queries, keys, causal_offset, STEP: tl.constexpr, MASKED: tl.constexpr
):
    """Returns `begin`, `plain_begin` and `end` for a tile of keys and one head.

    Only the queries in [begin, end) see any of the keys, and those in [plain_begin, end) are plain.

    Tensor cores add sixteen queries at a time, so the bits depend on where a step starts. Steps are therefore
    counted from the *origin*, the head's first query that sees any key at all, and padding before it changes
    no bit. With an origin of 5 and a STEP of 32, steps start at 5, 37, 69 and so on. `begin` is rounded down
    to such a start, and `plain_begin` is rounded up to one.
    """
    if MASKED:
        zeros = tl.zeros((SCAN_WIDTH,), tl.int32)
        origins, begins, ends = zeros + queries, zeros + queries, zeros
        plain_begins, plain_counts = zeros + queries, zeros
        for start in range(0, queries, SCAN_WIDTH):
            rows = start + tl.arange(0, SCAN_WIDTH)
            first_key, end_key, is_plain = read_spans(
                spans, rows, rows < queries, keys, causal_offset, MASKED
            )
            sees_some = (first_key < key_end) & (key_begin < end_key)
            sees_all = is_plain & (first_key <= key_begin) & (key_end <= end_key)
            origins = tl.minimum(origins, tl.where(first_key < end_key, rows, queries))
            begins = tl.minimum(begins, tl.where(sees_some, rows, queries))
            ends = tl.where(sees_some, rows + 1, ends)
            plain_begins = tl.minimum(plain_begins, tl.where(sees_all, rows, queries))
            plain_counts += sees_all.to(tl.int32)
        begin, end, plain_begin = tl.min(begins), tl.max(ends), tl.min(plain_begins)
        # Masking can be skipped only if the plain queries reach `end` without a gap.
        plain_begin = tl.where(tl.sum(plain_counts) == end - plain_begin, plain_begin, end)
        begin -= (begin - tl.min(origins)) % STEP
    else:
        begin = tl.maximum(key_begin + 1 - causal_offset, 0) // STEP * STEP
        end, plain_begin = queries, key_end - causal_offset
    return begin, begin + tl.cdiv(tl.maximum(plain_begin - begin, 0), STEP) * STEP, end


@triton.jit
def _accumulate(
    totals,
    tile,  # What the program holds throughout.
    source,  # Where this head's queries, gradients and statistics lie.
    masking,  # What it takes to apply the mask. It is not used if IS_PLAIN.
    begin,
    end,
    STEP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    IS_PLAIN: tl.constexpr,  # Whether these queries see all the tile's keys, with nothing added.
    MASKED: tl.constexpr,
    FAST: tl.constexpr,
):
    """Returns the totals of the two gradients, after one head's queries [begin, end) are added to them."""
    key_total, value_total = totals
    k, v, score_scale = tile
    query, query_stride, grad, grad_stride, statistics, queries = source
    key_index, spans, keys, causal_offset, mask_columns, mask_row_stride = masking
    step_rows = tl.arange(0, STEP)
    query = query + begin * query_stride + step_rows * query_stride
    grad = grad + begin * grad_stride + step_rows * grad_stride
    for start in range(begin, end, STEP):
        rows = start + step_rows
        present = rows < end
        q = load_rows(query, present, HEAD_SIZE, k.shape[1])
        grad_rows = load_rows(grad, present, VALUE_SIZE, v.shape[1])
        shift = tl.load(statistics + rows, present, 0.0)
        inverse_sum = tl.load(statistics + queries + rows, present, 0.0)
        delta = tl.load(statistics + queries + queries + rows, present, 0.0)
        scores = multiply(row_products(k, q), score_scale[:, None])
        if not IS_PLAIN:
            first_key, end_key, is_plain = read_spans(spans, rows, present, keys, causal_offset, MASKED)
            mask_pointers = mask_columns[:, None] + rows.to(tl.int64)[None, :] * mask_row_stride
            key_rows, span = key_index[:, None], (first_key[None, :], end_key[None, :], is_plain[None, :])
            scores = apply_mask(scores, key_rows, span, mask_pointers, MASKED, FAST)
        weights = score_exp(scores - shift[None, :], FAST) * inverse_sum[None, :]
        value_total = add_weighted(value_total, weights, grad_rows, FAST)
        scores_grad = weights * (row_products(v, grad_rows) - delta[None, :])
        key_total = add_weighted(key_total, scores_grad, q, FAST)
        query, grad = query + STEP * query_stride, grad + STEP * grad_stride
    return key_total, value_total


@triton.jit
def key_kernel(
    # Parameters mean what those of the same names do in `query_kernel`.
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
    group_size,
    queries,
    keys,
    causal_offset,
    scale_bits,
    spans_batch_stride,
    spans_head_stride,
    mask_batch_stride,
    mask_head_stride,
    mask_row_stride,
    mask_column_stride,
    query_batch_stride,
    query_head_stride,
    query_row_stride,
    key_batch_stride,
    key_head_stride,
    key_row_stride,
    value_batch_stride,
    value_head_stride,
    value_row_stride,
    grad_batch_stride,
    grad_head_stride,
    grad_row_stride,
    key_grad_batch_stride,
    key_grad_head_stride,
    key_grad_row_stride,
    value_grad_batch_stride,
    value_grad_head_stride,
    value_grad_row_stride,
    HEIGHT: tl.constexpr,  # The keys of a tile.
    HEAD_SIZE: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    MASKED: tl.constexpr,
    FAST: tl.constexpr,
    PDL: tl.constexpr,
    STEP: tl.constexpr,  # The queries that it takes at a time.
):
    """Computes the gradients of one tile of keys and values. `matrix` numbers the (batch, key head) pairs."""
    heads, group_size = tl.cast(heads, tl.int32), tl.cast(group_size, tl.int32)
    queries, keys = tl.cast(queries, tl.int32), tl.cast(keys, tl.int32)
    causal_offset = tl.cast(causal_offset, tl.int32)
    tiles = tl.cdiv(keys, HEIGHT)
    matrix, key_begin = tl.program_id(0) // tiles, tl.program_id(0) % tiles * HEIGHT
    key_heads = heads // group_size
    batch, key_head = (matrix // key_heads).to(tl.int64), (matrix % key_heads).to(tl.int64)
    key_index = key_begin + tl.arange(0, HEIGHT)
    present, row = key_index < keys, key_index.to(tl.int64)
    begin_launch(0, PDL)  # Wait for the previous kernel.
    key += aligned(batch * key_batch_stride + key_head * key_head_stride + row * key_row_stride, VECTOR)
    value += aligned(
        batch * value_batch_stride + key_head * value_head_stride + row * value_row_stride, VECTOR
    )
    k, v = load_rows(key, present, HEAD_SIZE, HEAD_WIDTH), load_rows(value, present, VALUE_SIZE, VALUE_WIDTH)
    scale = tl.zeros((HEIGHT,), tl.float32) + float_from_bits(scale_bits)
    tile = k, v, in_score_units(scale, FAST)

    key_total = tl.zeros((HEIGHT, HEAD_WIDTH), tl.float32)
    value_total = tl.zeros((HEIGHT, VALUE_WIDTH), tl.float32)
    for member in range(group_size):
        head = key_head * group_size + member
        head_spans = spans + batch * spans_batch_stride + head * spans_head_stride
        key_end = tl.minimum(key_begin + HEIGHT, keys)
        begin, plain_begin, end = _query_range(
            head_spans, key_begin, key_end, queries, keys, causal_offset, STEP, MASKED
        )
        source = (
            query + aligned(batch * query_batch_stride + head * query_head_stride, VECTOR),
            aligned(query_row_stride, VECTOR),
            grad + aligned(batch * grad_batch_stride + head * grad_head_stride, VECTOR),
            aligned(grad_row_stride, VECTOR),
            statistics + (batch * heads + head) * 3 * queries,
            queries,
        )
        mask_columns = mask + batch * mask_batch_stride + head * mask_head_stride + row * mask_column_stride
        masking = key_index, head_spans, keys, causal_offset, mask_columns, mask_row_stride
        # First add the queries that need masking (IS_PLAIN is False), and then the plain ones.
        totals, masked_end = (key_total, value_total), tl.minimum(plain_begin, end)
        totals = _accumulate(
            totals, tile, source, masking, begin, masked_end, STEP, HEAD_SIZE, VALUE_SIZE, False, MASKED, FAST
        )
        key_total, value_total = _accumulate(
            totals, tile, source, masking, plain_begin, end, STEP, HEAD_SIZE, VALUE_SIZE, True, MASKED, FAST
        )

    head_offset = batch * key_grad_batch_stride + key_head * key_grad_head_stride
    key_grad += aligned(head_offset + row * key_grad_row_stride, VECTOR)
    head_offset = batch * value_grad_batch_stride + key_head * value_grad_head_stride
    value_grad += aligned(head_offset + row * value_grad_row_stride, VECTOR)
    store_rows(key_grad, present, multiply(key_total, scale[:, None]), HEAD_SIZE)
    store_rows(value_grad, present, value_total, VALUE_SIZE)
