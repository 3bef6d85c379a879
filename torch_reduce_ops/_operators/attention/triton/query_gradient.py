"""The first kernel of attention's backward pass, which computes the gradient of the queries.

A program holds a tile of queries (query_tiles.py) and their results' gradients, and walks the keys that they
see. It rebuilds each weight from the statistics that the forward pass saved. With `delta = grad . out`,

    query_grad += weight * (grad . value - delta) * key

For key_gradient.py it also stores each query's *record*: its shift, inverse sum and `delta`, and 1 if it sees
a key and has a gradient, or else 0.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import multiply, widen
from torch_reduce_ops._backends.triton.trees import sum_rows

from ..problem import TERMS_PER_PIECE
from .arithmetic import add_weighted, float_from_bits, is_kept, products_gradient, row_products, score_exp
from .query_tiles import (
    is_restart,
    key_range,
    load_queries,
    load_seeds,
    masked_scores,
    next_pass,
    restart_steps,
    step_count,
    tile_of,
    tile_pointers,
)
from .sequences import (
    item_at,
    item_count,
    keys_and_values,
    load_rows,
    load_step,
    query_offsets,
    statistic_pointers,
    store_rows,
)
from .softmax import load_sinks

_PIECE = tl.constexpr(TERMS_PER_PIECE)


@triton.jit
def _load_statistic(tensor, strides, tile, which):
    return tl.load(
        statistic_pointers(tensor, strides, tile.sequence, tile.head, tile.query, which), tile.present, 0.0
    )


@triton.jit
def _prepare(grad, tile, tensors, sizes, strides, OPTIONS: tl.constexpr):
    """Returns each row's shift, inverse sum and delta, and stores its record and its sink's term."""
    out = load_rows(
        tile_pointers(tensors.out, strides.out, tile, OPTIONS.vector),
        tile.present,
        OPTIONS.value_size,
        OPTIONS.value_width,
    )
    grad = widen(grad, tl.float32)
    delta, has_gradient = (
        sum_rows(multiply(grad, widen(out, tl.float32))) + 0.0,
        tl.max((grad != 0).to(tl.int32), 1) != 0,
    )
    if OPTIONS.lse_grad:
        lse_grad = _load_statistic(tensors.statistics_grad, strides.statistics_grad, tile, 0)
        delta, has_gradient = delta - lse_grad, has_gradient | (lse_grad != 0)
    shift = _load_statistic(tensors.statistics, strides.statistics, tile, 1)
    inverse_sum = _load_statistic(tensors.statistics, strides.statistics, tile, 2)

    offsets = query_offsets(sizes, tile.sequence, tile.head, tile.query)
    record = shift, inverse_sum, delta, (has_gradient & (tile.span.first < tile.span.end)).to(tl.float32)
    for field in tl.static_range(4):
        tl.store(tensors.query_records + 4 * offsets + field, record[field], tile.present)
    if OPTIONS.sinks:
        sinks = load_sinks(tensors, strides, tile.sequence, tile.head, OPTIONS.fast)
        sink_weight = multiply(score_exp(sinks - shift, OPTIONS.fast), inverse_sum)
        tl.store(tensors.sink_terms + offsets, 0.0 - multiply(sink_weight, delta), tile.present)
    return shift, inverse_sum, delta


@triton.jit
def _walk(
    q, grad, statistics, key_rows, value_rows, tile, active, tensors, sizes, strides, OPTIONS: tl.constexpr
):
    """Returns the gradient of the active rows, before it is multiplied by the scale."""
    STEP: tl.constexpr = OPTIONS.step
    shift, inverse_sum, delta = statistics
    keys, seeds = key_range(tile.span, active, OPTIONS), load_seeds(tensors, strides, tile, OPTIONS)
    restarts = restart_steps(tile.span, active, keys, _PIECE, OPTIONS)
    total = tl.zeros(q.shape, tl.float32)
    piece = tl.zeros(q.shape, tl.float32)
    for step in range(step_count(keys, STEP)):
        begin = keys.begin + step * STEP
        if not OPTIONS.fast and is_restart(restarts, step, _PIECE // STEP):
            is_ending = ((begin - tile.span.first) % _PIECE == 0)[:, None]
            total, piece = total + tl.where(is_ending, piece, 0.0), tl.where(is_ending, 0.0, piece)
        k = load_step(key_rows, begin, keys.end, OPTIONS.head_size, OPTIONS.head_width, OPTIONS.tma, OPTIONS)
        v = load_step(
            value_rows, begin, keys.end, OPTIONS.value_size, OPTIONS.value_width, OPTIONS.tma, OPTIONS
        )
        scores, capped = masked_scores(
            row_products(q, k), begin, keys, tile, tensors, sizes, strides, OPTIONS
        )
        weights = score_exp(scores - shift[:, None], OPTIONS.fast)
        if not OPTIONS.fast:
            weights *= inverse_sum[:, None]
        kept = is_kept(
            seeds, tile.query[:, None], begin + tl.arange(0, STEP)[None, :], sizes.dropout_threshold
        )
        gradient = products_gradient(
            weights, row_products(grad, v), delta[:, None], kept, capped, sizes.factors, OPTIONS
        )
        piece = add_weighted(piece, gradient, k, OPTIONS.fast)
    # With 16-bit weights there is one piece, and the division by the sum is left to the end.
    return multiply(piece, inverse_sum[:, None]) if OPTIONS.fast else total + piece


@triton.jit
def query_gradient_kernel(
    key_descriptor, value_descriptor, tensors, sizes, strides, OPTIONS: tl.constexpr, PDL: tl.constexpr
):
    """Computes one item (sequences.py), in as many passes as it needs."""
    begin_launch(0, PDL)
    if OPTIONS.packed and tl.program_id(0) >= item_count(tensors, sizes, False, OPTIONS):
        return
    tile = tile_of(
        item_at(tl.program_id(0), tensors, sizes, False, OPTIONS), tensors, sizes, strides, OPTIONS
    )
    q = load_queries(tensors, strides, tile, tile.present, OPTIONS)
    grad = load_rows(
        tile_pointers(tensors.grad, strides.grad, tile, OPTIONS.vector),
        tile.present,
        OPTIONS.value_size,
        OPTIONS.value_width,
    )
    statistics = _prepare(grad, tile, tensors, sizes, strides, OPTIONS)
    key_rows, value_rows = keys_and_values(
        key_descriptor, value_descriptor, tensors, sizes, strides, tile.sequence, tile.first_head
    )
    pending, has_more = tile.present, tl.program_id(0) >= 0
    while has_more:
        active = next_pass(tile.span, pending, OPTIONS)
        total = _walk(
            q, grad, statistics, key_rows, value_rows, tile, active, tensors, sizes, strides, OPTIONS
        )
        sees_keys = tile.span.end > 0  # A query that lies outside every sequence may be NaN.
        total = tl.where(sees_keys[:, None], total, 0.0)
        pointers = tile_pointers(tensors.query_grad, strides.query_grad, tile, OPTIONS.vector)
        store_rows(pointers, active, multiply(total, float_from_bits(sizes.factors.scale)), OPTIONS.head_size)
        pending &= ~active
        has_more = tl.max(pending.to(tl.int32)) != 0
