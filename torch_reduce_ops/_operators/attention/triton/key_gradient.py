"""The second kernel of attention's backward pass, which computes the gradients of the keys and the values.

A program holds a tile of keys and their values. It walks the heads that share them, and each head's queries,
in ascending order, so it needs no atomics. From each query's record (query_gradient.py),

    weight      = exp(score - shift) * inverse_sum
    value_grad += weight * grad
    key_grad   += weight * (grad . value - delta) * query

Its scores have a row for each key, and a column for each query.

The bits depend on where the steps over the queries start, because tensor cores add sixteen at a time, and
float32 sums restart for each piece. So the steps are counted from the *origin*: the sequence's first query
that has a gradient. Padding before it then changes no bit. If a mask packs several sequences, each is a *run*
of queries (masks.py) with an origin of its own.
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_reduce_ops._backends.gpu import TENSOR_CORE_DEPTH
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import multiply

from ..problem import TERMS_PER_PIECE
from .arithmetic import (
    HIDDEN,
    add_weighted,
    float_from_bits,
    is_kept,
    products_gradient,
    row_products,
    score_exp,
    scores_of,
)
from .sequences import (
    Rows,
    Sequence,
    head_offset,
    item_at,
    item_count,
    load_rows,
    load_step,
    query_offsets,
    row_pointers,
    store_rows,
)
from .spans import apply_entries, is_inside, mask_matrix, mask_rows, queries_that_see, spans_of

_PIECE = tl.constexpr(TERMS_PER_PIECE)
_TENSOR_CORE_DEPTH = tl.constexpr(TENSOR_CORE_DEPTH)
_SEARCH_WIDTH = tl.constexpr(256)


class _KeyTile(NamedTuple):
    sequence: Sequence
    key: Any  # The number of each row's key.
    k: Any
    v: Any


class _Gradients(NamedTuple):
    key: Any
    value: Any


@triton.jit
def _find_origin(records, start, stop):
    """Returns the first query in [start, stop) that has a gradient, or else a number from `stop` on."""
    while tl.load(records + 4 * start.to(tl.int64) + 3, start < stop, 1.0) == 0:
        query = start + tl.arange(0, _SEARCH_WIDTH)
        has_gradient = tl.load(records + 4 * query.to(tl.int64) + 3, query < stop, 1.0) != 0
        start = tl.min(tl.where(has_gradient, query, start + _SEARCH_WIDTH))
    return start


@triton.jit
def _load_records(records, begin, present):
    """Returns the shift, inverse sum and delta of a step of queries. One load fetches all three."""
    STEP: tl.constexpr = present.shape[0]
    fields = load_rows(records + 4 * begin.to(tl.int64) + 4 * tl.arange(0, STEP), present, 4, 4)
    even_fields, odd_fields = tl.split(tl.reshape(fields, (STEP, 2, 2)))
    shift, delta = tl.split(even_fields)
    return shift, tl.split(odd_fields)[0], delta


@triton.jit
def _add_run(
    totals,
    tile,
    query_rows,
    grad_rows,
    seen_by,
    run_start,
    run_stop,
    tensors,
    sizes,
    strides,
    OPTIONS: tl.constexpr,
):
    """Returns the totals after one run of one head's queries has been added. `seen_by` is a QueryRange."""
    STEP: tl.constexpr = OPTIONS.step
    sequence, head = tile.sequence, query_rows.head
    stop, plain_end = (
        tl.minimum(seen_by.end, run_stop),
        tl.minimum(tl.minimum(seen_by.plain_end, seen_by.end), run_stop),
    )
    records = tensors.query_records + 4 * query_offsets(sizes, sequence, head, 0)
    origin = _find_origin(records, run_start, stop)
    ALIGNMENT: tl.constexpr = _TENSOR_CORE_DEPTH if OPTIONS.fast else STEP
    first = origin + tl.maximum(seen_by.begin - origin, 0) // ALIGNMENT * ALIGNMENT
    seed = tl.load(tensors.seeds + head_offset(strides.seeds, sequence, head), OPTIONS.dropout, 0)

    # With 16-bit weights there is only one piece, which goes on from the earlier runs.
    piece = totals if OPTIONS.fast else _Gradients(tl.zeros_like(totals.key), tl.zeros_like(totals.value))
    for step in range(tl.maximum(tl.cdiv(stop - first, STEP), 1)):
        begin = first + step * STEP
        if not OPTIONS.fast and (begin - origin) % _PIECE == 0:
            totals = _Gradients(totals.key + piece.key, totals.value + piece.value)
            piece = _Gradients(tl.zeros_like(totals.key), tl.zeros_like(totals.value))
        query = begin + tl.arange(0, STEP)
        present = query < stop
        q = load_step(query_rows, begin, stop, OPTIONS.head_size, OPTIONS.head_width, OPTIONS.tma, OPTIONS)
        grad = load_step(
            grad_rows, begin, stop, OPTIONS.value_size, OPTIONS.value_width, OPTIONS.tma, OPTIONS
        )
        shift, inverse_sum, delta = _load_records(records, begin, present)

        scores, capped = scores_of(row_products(tile.k, q), sizes.factors, OPTIONS)
        is_cut = (begin < seen_by.plain_begin) | (begin + STEP > plain_end)
        # Nesting these two branches would make Triton compute the weights twice, in two layouts.
        if is_cut:
            span = spans_of(query, present, tensors, sizes, strides, sequence, head, OPTIONS)
            scores = tl.where(is_inside(span, tile.key, 0, OPTIONS.firsts_differ), scores, HIDDEN)
        if OPTIONS.masked and is_cut & (seen_by.reads_mask != 0):
            span = spans_of(query, present, tensors, sizes, strides, sequence, head, OPTIONS)
            rows = mask_rows(tensors, strides, sequence, head, query)
            scores = apply_entries(scores, rows, tile.key, span, strides, 0, OPTIONS.fast)
        weights = score_exp(scores - shift[None, :], OPTIONS.fast) * inverse_sum[None, :]
        kept = is_kept(seed, query[None, :], tile.key[:, None], sizes.dropout_threshold)
        kept_weights = tl.where(kept, weights, 0.0) if OPTIONS.dropout else weights
        value_piece = add_weighted(piece.value, kept_weights, grad, OPTIONS.fast)
        gradient = products_gradient(
            weights, row_products(tile.v, grad), delta[None, :], kept, capped, sizes.factors, OPTIONS
        )
        piece = _Gradients(add_weighted(piece.key, gradient, q, OPTIONS.fast), value_piece)
    return piece if OPTIONS.fast else _Gradients(totals.key + piece.key, totals.value + piece.value)


@triton.jit
def key_gradient_kernel(
    query_descriptor, grad_descriptor, tensors, sizes, strides, OPTIONS: tl.constexpr, PDL: tl.constexpr
):
    """Computes one item (sequences.py)."""
    VECTOR: tl.constexpr = OPTIONS.vector
    begin_launch(0, PDL)
    if OPTIONS.packed and tl.program_id(0) >= item_count(tensors, sizes, True, OPTIONS):
        return
    item = item_at(tl.program_id(0), tensors, sizes, True, OPTIONS)
    sequence, key_head, key = (
        item.sequence,
        item.matrix,
        item.tile * OPTIONS.height + tl.arange(0, OPTIONS.height),
    )
    present, row = key < sequence.keys, sequence.key_start + key
    is_needed = present & (sequence.queries > 0)  # Keys that no sequence uses may hold anything.
    k = load_rows(
        row_pointers(tensors.key, strides.key, sequence, key_head, row, VECTOR),
        is_needed,
        OPTIONS.head_size,
        OPTIONS.head_width,
    )
    v = load_rows(
        row_pointers(tensors.value, strides.value, sequence, key_head, row, VECTOR),
        is_needed,
        OPTIONS.value_size,
        OPTIONS.value_width,
    )
    tile, totals = (
        _KeyTile(sequence, key, k, v),
        _Gradients(tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)),
    )

    for member in range(tl.maximum(sizes.group_size, 1)):
        head = key_head * sizes.group_size + member
        query_rows = Rows(
            query_descriptor,
            tensors.query,
            strides.query,
            sequence,
            head,
            sequence.query_start,
            tensors.page_table,
        )
        grad_rows = Rows(
            grad_descriptor,
            tensors.grad,
            strides.grad,
            sequence,
            head,
            sequence.query_start,
            tensors.page_table,
        )
        seen_by = queries_that_see(item.tile, tensors, sizes, strides, sequence, head, OPTIONS)
        if OPTIONS.masked:
            runs = tensors.runs + mask_matrix(sizes, strides, sequence, head) * (2 * sizes.queries + 1)
            is_seen = seen_by.begin < seen_by.end
            run = tl.load(runs + seen_by.begin, is_seen, 0)
            run_start = tl.load(runs + sizes.queries + run, is_seen, seen_by.end)
            while run_start < seen_by.end:
                run += 1
                run_stop = tl.load(runs + sizes.queries + run)
                totals = _add_run(
                    totals,
                    tile,
                    query_rows,
                    grad_rows,
                    seen_by,
                    run_start,
                    run_stop,
                    tensors,
                    sizes,
                    strides,
                    OPTIONS,
                )
                run_start = run_stop
        else:
            totals = _add_run(
                totals,
                tile,
                query_rows,
                grad_rows,
                seen_by,
                head * 0,
                sequence.queries,
                tensors,
                sizes,
                strides,
                OPTIONS,
            )

    key_grad, value_grad = multiply(totals.key, float_from_bits(sizes.factors.scale)), totals.value
    if OPTIONS.dropout:
        value_grad = multiply(value_grad, float_from_bits(sizes.factors.dropout))
    store_rows(
        row_pointers(tensors.key_grad, strides.key_grad, sequence, key_head, row, VECTOR),
        present,
        key_grad,
        OPTIONS.head_size,
    )
    store_rows(
        row_pointers(tensors.value_grad, strides.value_grad, sequence, key_head, row, VECTOR),
        present,
        value_grad,
        OPTIONS.value_size,
    )
