"""The kernel over tiles of queries. It computes attention's result, or in the backward pass `query_grad`.

A program holds a tile of queries, and walks the blocks of keys that any of them sees, with an online softmax.
For each query it keeps `row_max`, the largest score so far; `row_sum`, the sum of the weights
`exp(score - row_max)`; and `total`, the sum of the values times those weights. When the maximum grows, both
sums are multiplied by `rescale`. The result is `total / row_sum`. docs/products.md gives the exact steps.

In the backward pass it repeats that softmax, but sums the keys, each times `weight * (grad . value - delta)`,
where `delta = grad . out`. It stores three statistics per query for `key_kernel` (keys.py).

A key is *hidden* from a query that may not attend to it. A query's *span* (masks.py) is the range
[first, end) outside which all keys are hidden. The span is *plain* if the query sees every key inside it, and
the mask adds nothing to their scores.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import multiply, widen
from torch_reduce_ops._backends.triton.trees import sum_rows

from ..problem import KEYS_PER_BLOCK
from .arithmetic import (
    add_weighted,
    float_from_bits,
    in_score_units,
    load_rows,
    row_products,
    score_exp,
    store_rows,
)
from .masks import HIDDEN, SCAN_WIDTH, apply_mask, read_spans

_BLOCK = tl.constexpr(KEYS_PER_BLOCK)


@triton.jit
def _block_sum(weights):
    """Sums each row of a block: neighbours in pairs, then the upper half onto the lower until one is left.

    Every backend adds in this order, whereas `tl.sum` of a whole row would add in an order that depends on
    the tile. The loop is written for blocks of 64: it halves the 32 pair sums four times, which leaves two.
    """
    terms = tl.sum(tl.reshape(weights, (weights.shape[0], _BLOCK // 2, 2)), 2)
    for _ in tl.static_range(4):
        terms = tl.sum(tl.reshape(terms, (terms.shape[0], 2, terms.shape[1] // 2)), 1)
    return tl.sum(terms, 1)


@triton.jit
def _load_block(
    source, begin, end, SIZE: tl.constexpr, WIDTH: tl.constexpr, VECTOR: tl.constexpr, TMA: tl.constexpr
):
    """Loads a block of one head's keys or values, starting at row `begin`.

    Rows from `end` on are hidden from the whole tile. TMA loads them anyway, and plain loads give zeros.
    """
    tensor, batch, head, column, batch_stride, head_stride, row_stride = source
    if TMA:
        return tl.reshape(tensor.load([batch, head, begin, column]), (_BLOCK, WIDTH))
    else:
        start = aligned(batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride + column, VECTOR)
        rows, row_stride = tl.arange(0, _BLOCK), aligned(row_stride, VECTOR)
        starts = tensor + start + begin * row_stride + rows * row_stride
        return load_rows(starts, begin + rows < end, SIZE, WIDTH)


@triton.jit
def _masked_key_range(spans, first, end, is_plain, present, queries, keys, causal_offset):
    """Returns a tile's `key_begin`, `plain_end` and `key_end`, from the spans of its queries.

    Blocks are counted from the first key that any query of the head sees, so padding changes no bit. If that
    is key 10, and this tile's first visible key is 100, then blocks start at 10, 74, 138 and so on, and
    `key_begin` is 74. Every query of the tile sees all keys in [key_begin, plain_end), with nothing added.
    """
    head_firsts = tl.zeros((SCAN_WIDTH,), tl.int32) + keys
    for begin in range(0, queries, SCAN_WIDTH):
        others = begin + tl.arange(0, SCAN_WIDTH)
        others_first = read_spans(spans, others, others < queries, keys, causal_offset, True)[0]
        head_firsts = tl.minimum(head_firsts, others_first)
    key_begin = tl.min(first)
    key_begin -= (key_begin - tl.min(head_firsts)) % _BLOCK
    plain_end = tl.min(tl.where(present, tl.where(is_plain & (first <= key_begin), end, 0), keys))
    return key_begin, plain_end, tl.max(end)


@triton.jit
def query_kernel(
    key,  # With TMA, this and `value` are descriptors. Our launcher needs descriptors to come first.
    value,
    query,
    mask,
    spans,  # If MASKED, what `span_kernel` wrote (masks.py).
    out,  # Written in the forward pass, and read in the backward pass.
    grad,  # The gradient of `out`. This and the next two are used only in the backward pass.
    query_grad,
    statistics,  # (batch, heads, 3, queries): each query's shift, inverse sum and delta.
    # The sizes and strides are those of an Attention (problem.py).
    heads,
    group_size,
    queries,
    keys,
    causal_offset,  # Query i may see key j only if j < i + causal_offset.
    scale_bits,  # The bit pattern of the float32 scale.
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
    out_batch_stride,
    out_head_stride,
    out_row_stride,
    query_grad_batch_stride,
    query_grad_head_stride,
    query_grad_row_stride,
    HEIGHT: tl.constexpr,  # The rows of a tile.
    HEAD_SIZE: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,  # HEAD_SIZE, padded to a power of two.
    VALUE_SIZE: tl.constexpr,  # The columns of the values that one program takes.
    VALUE_WIDTH: tl.constexpr,  # VALUE_SIZE, padded to a power of two.
    VECTOR: tl.constexpr,  # Every row starts at a multiple of this many elements.
    MASKED: tl.constexpr,
    FAST: tl.constexpr,  # Whether to use the GPU's exp2 and 16-bit weights (arithmetic.py).
    PDL: tl.constexpr,  # Programmatic dependent launch: whether it may start before the previous kernel ends.
    PACKED_HEADS: tl.constexpr,  # How many heads, which all read the same keys, share a tile.
    VALUE_PARTS: tl.constexpr,  # How many programs share a tile. Each computes all its scores.
    TMA: tl.constexpr,  # Whether the copy engine of sm_90 fetches the keys and values.
    BACKWARD: tl.constexpr,
):
    """Computes one tile of queries.

    The packed heads alternate along the rows. With two of them, the rows are (query 0, head 0),
    (query 0, head 1), (query 1, head 0) and so on.
    """
    # Find the tile, and the query and the head of each of its rows. A matrix is one set of packed heads.
    heads, group_size = tl.cast(heads, tl.int32), tl.cast(group_size, tl.int32)
    queries, keys = tl.cast(queries, tl.int32), tl.cast(keys, tl.int32)
    causal_offset = tl.cast(causal_offset, tl.int32)
    tiles, tile = tl.cdiv(queries * PACKED_HEADS, HEIGHT), tl.program_id(0) // VALUE_PARTS
    # The last tiles of a causal head see the most keys, so they are started first.
    matrix, first_row = tile // tiles, (tiles - 1 - tile % tiles) * HEIGHT
    batch32 = matrix // (heads // PACKED_HEADS)  # TMA takes its coordinates in 32 bits.
    first_head = matrix % (heads // PACKED_HEADS) * PACKED_HEADS
    rows, column = first_row + tl.arange(0, HEIGHT), tl.program_id(0) % VALUE_PARTS * VALUE_SIZE
    present, batch = rows // PACKED_HEADS < queries, batch32.to(tl.int64)
    row, head = (rows // PACKED_HEADS).to(tl.int64), (first_head + rows % PACKED_HEADS).to(tl.int64)
    begin_launch(0, PDL)  # Wait for the previous kernel.

    # The tile sees keys in [key_begin, key_end). Before `plain_end`, no query needs the mask.
    spans += batch * spans_batch_stride + first_head.to(tl.int64) * spans_head_stride
    first, end, is_plain = read_spans(spans, rows // PACKED_HEADS, present, keys, causal_offset, MASKED)
    if MASKED:
        key_begin, plain_end, key_end = _masked_key_range(
            spans, first, end, is_plain, present, queries, keys, causal_offset
        )
    else:
        key_begin, plain_end = 0, tl.minimum(first_row // PACKED_HEADS + causal_offset, keys)
        last_query = tl.minimum((first_row + HEIGHT - 1) // PACKED_HEADS, queries - 1)
        key_end = tl.minimum(last_query + causal_offset, keys)

    # Load what the program holds throughout.
    query += aligned(batch * query_batch_stride + head * query_head_stride + row * query_row_stride, VECTOR)
    q, zeros = load_rows(query, present, HEAD_SIZE, HEAD_WIDTH), tl.zeros((HEIGHT,), tl.float32)
    out += aligned(batch * out_batch_stride + head * out_head_stride + row * out_row_stride + column, VECTOR)
    scale = zeros + float_from_bits(scale_bits)
    if BACKWARD:
        grad += aligned(batch * grad_batch_stride + head * grad_head_stride + row * grad_row_stride, VECTOR)
        grad_rows = load_rows(grad, present, VALUE_SIZE, VALUE_WIDTH)
        out_rows = load_rows(out, present, VALUE_SIZE, VALUE_WIDTH)
        delta = sum_rows(multiply(widen(grad_rows, tl.float32), widen(out_rows, tl.float32))) + 0.0
    key_head = first_head // group_size
    key_source = key, batch32, key_head, 0, key_batch_stride, key_head_stride, key_row_stride
    value_source = value, batch32, key_head, column, value_batch_stride, value_head_stride, value_row_stride
    mask += batch * mask_batch_stride + head * mask_head_stride + row * mask_row_stride

    row_max, row_sum, score_scale = zeros + HIDDEN, zeros, in_score_units(scale, FAST)
    total = tl.zeros((HEIGHT, HEAD_WIDTH if BACKWARD else VALUE_WIDTH), tl.float32)
    # There is always a step, since ptxas would serialize the tensor core instructions of a loop that might
    # not run. That is harmless, because a block whose keys are all hidden changes nothing.
    for block in range(tl.maximum(tl.cdiv(key_end - key_begin, _BLOCK), 1)):
        begin = key_begin + block * _BLOCK
        k = _load_block(key_source, begin, key_end, HEAD_SIZE, HEAD_WIDTH, VECTOR, TMA)
        scores = multiply(row_products(q, k), score_scale[:, None])
        if begin + _BLOCK > plain_end:
            key_index = begin + tl.arange(0, _BLOCK)[None, :]
            mask_pointers = mask[:, None] + key_index.to(tl.int64) * mask_column_stride
            span = first[:, None], end[:, None], is_plain[:, None]
            scores = apply_mask(scores, key_index, span, mask_pointers, MASKED, FAST)
        old_max, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1))
        shift = tl.where(row_max == HIDDEN, 0.0, row_max)  # Subtracting -inf from itself would give NaN.
        rescale = score_exp(old_max - shift, FAST)
        weights = score_exp(scores - shift[:, None], FAST)
        row_sum = multiply(row_sum, rescale) + _block_sum(weights)
        v = _load_block(value_source, begin, key_end, VALUE_SIZE, VALUE_WIDTH, VECTOR, TMA)
        total *= rescale[:, None]
        if BACKWARD:
            total = add_weighted(total, weights * (row_products(grad_rows, v) - delta[:, None]), k, FAST)
        else:
            total = add_weighted(total, weights, v, FAST)

    inverse_sum = tl.where(row_sum == 0, 0.0, tl.div_rn(zeros + 1.0, row_sum))
    if BACKWARD:
        head_offset = batch * query_grad_batch_stride + head * query_grad_head_stride
        query_grad += aligned(head_offset + row * query_grad_row_stride, VECTOR)
        store_rows(query_grad, present, multiply(total * inverse_sum[:, None], scale[:, None]), HEAD_SIZE)
        statistics += (batch * heads + head) * 3 * queries + row
        tl.store(statistics, tl.where(row_max == HIDDEN, 0.0, row_max), present)
        tl.store(statistics + queries, inverse_sum, present)
        tl.store(statistics + queries + queries, delta, present)
    else:
        store_rows(out, present, multiply(total, inverse_sum[:, None]), VALUE_SIZE)
