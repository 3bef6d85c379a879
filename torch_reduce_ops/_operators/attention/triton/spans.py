"""Which keys each query sees, for attention's Triton kernels.

A query's `Span` is the range of keys [first, end) outside which it sees none. The span is *plain* if the
query sees every key inside it with nothing added to its score, so that the mask need not be read again:

    mask row 0 1 1 1 0    first = 1, end = 4, plain
    mask row 0 1 0 1 0    first = 1, end = 4, not plain
    mask row 0 0 0 0 0    end = 0, plain

Without a mask, the spans follow from the window. With one, masks.py finds them before the other kernels run.
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.reducers import INTERPRETED, widen

from .arithmetic import HIDDEN, float_from_bits, in_score_units
from .sequences import head_offset

# The PTX of `$0 = $2 ? *$1 : 0`, for entries of each width.
_LOAD_8, _LOAD_16, _LOAD_32 = (
    tl.constexpr(
        f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; @p ld.global.u{bits} $0, [$1]; @!p mov.b32 $0, 0; }}"
    )
    for bits in (8, 16, 32)
)


@triton.jit
def _load_entries(pointers, wanted):
    """Loads a mask's entries with inline PTX, and gives 0 for those that are not wanted.

    A `tl.load` would make Triton convert the scores, and so the softmax, to the load's layout of threads.
    """
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if INTERPRETED:
        return tl.load(pointers, wanted, 0)
    else:
        BITS: tl.constexpr = DTYPE.primitive_bitwidth
        LOAD: tl.constexpr = _LOAD_8 if BITS == 8 else _LOAD_16 if BITS == 16 else _LOAD_32
        UNSIGNED: tl.constexpr = tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.uint32
        arguments = [pointers.to(tl.int64), wanted.to(tl.int32)]
        word = tl.inline_asm_elementwise(LOAD, "=r,l,r", arguments, tl.uint32, True, 1)
        return word.to(UNSIGNED).to(DTYPE, bitcast=True)


class Span(NamedTuple):
    first: Any
    end: Any
    is_plain: Any
    highest_hiding: Any  # An entry of a float mask hides its key if it is at most this.


class QueryRange(NamedTuple):
    """Only the queries [begin, end) see any key of a tile. Those of the inner range see them all plainly."""

    begin: Any
    end: Any
    plain_begin: Any
    plain_end: Any
    reads_mask: Any  # Whether any of them has a span that is not plain.


@triton.jit
def decode(entries, highest_hiding):
    """Returns, for each entry of a mask, whether its key is seen and what is added to its score."""
    if entries.dtype == tl.uint8:
        return entries != 0, tl.zeros(entries.shape, tl.float32)
    else:
        added = widen(entries, tl.float32)
        return ~(added <= highest_hiding), added  # A NaN hides nothing.


@triton.jit
def keys_in_window(query, queries, keys, window):
    """Returns the first key and the end of the keys that the window and `is_causal` leave to each query."""
    diagonal = query + (keys - queries)
    end = tl.minimum(
        diagonal + window.right + 1, tl.where(window.is_causal != 0, tl.minimum(query + 1, keys), keys)
    )
    return tl.maximum(diagonal - window.left, 0), end


@triton.jit
def mask_matrix(sizes, strides, sequence, head):
    """Returns the number of a head's (queries, keys) matrix, among the distinct ones that the mask has."""
    batch = tl.where(strides.mask.batch != 0, sequence.batch, 0)
    return batch.to(tl.int64) * sizes.mask_heads + tl.minimum(head, sizes.mask_heads - 1)


@triton.jit
def load_spans(spans, query, present):
    """Returns the Span of some queries from one matrix of what `span_kernel` wrote."""
    fields = spans + 4 * query.to(tl.int64)
    first, end, is_plain = (
        tl.load(fields, present, 0),
        tl.load(fields + 1, present, 0),
        tl.load(fields + 2, present, 1),
    )
    return Span(first, end, is_plain != 0, float_from_bits(tl.load(fields + 3, present, 0)))


@triton.jit
def spans_of(query, present, tensors, sizes, strides, sequence, head, OPTIONS: tl.constexpr):
    """Returns the Span of some queries of one head. It is empty where `present` is false."""
    if OPTIONS.masked:
        spans = tensors.spans + mask_matrix(sizes, strides, sequence, head) * 4 * sizes.queries
        return load_spans(spans, query, present)
    else:
        first, end = keys_in_window(query, sequence.queries, sequence.keys, sizes.window)
        if not OPTIONS.windowed:
            first = tl.zeros_like(first)
        return Span(
            first, tl.where(present & (first < end), end, 0), first >= 0, tl.zeros(first.shape, tl.float32)
        )


@triton.jit
def queries_that_see(tile, tensors, sizes, strides, sequence, head, OPTIONS: tl.constexpr):
    """Returns the QueryRange of a tile of keys."""
    if OPTIONS.masked:
        tiles = tl.cdiv(sizes.keys, OPTIONS.height)
        fields = tensors.query_ranges + (mask_matrix(sizes, strides, sequence, head) * tiles + tile) * 5
        return QueryRange(
            tl.load(fields),
            tl.load(fields + 1),
            tl.load(fields + 2),
            tl.load(fields + 3),
            tl.load(fields + 4),
        )
    else:
        first_key, window = tile * OPTIONS.height, sizes.window
        last_key = tl.minimum(first_key + OPTIONS.height, sequence.keys) - 1
        # Key j is seen by the queries from `j - earliest` to `j + latest`.
        earliest = sequence.keys - sequence.queries + window.right
        earliest = tl.where(window.is_causal != 0, tl.minimum(earliest, 0), earliest)
        latest = window.left - (sequence.keys - sequence.queries)
        end = tl.minimum(last_key + latest + 1, sequence.queries)
        return QueryRange(
            tl.maximum(first_key - earliest, 0), end, last_key - earliest, first_key + latest + 1, tile * 0
        )


@triton.jit
def is_inside(span, key, KEY_AXIS: tl.constexpr, CHECKS_FIRST: tl.constexpr):
    """Returns which keys lie in each span. `key` runs along KEY_AXIS, and the spans along the other axis."""
    key = tl.expand_dims(key, 1 - KEY_AXIS)
    if CHECKS_FIRST:  # As an unsigned number, the distance to a key before the first is very large.
        distance, length = key - tl.expand_dims(span.first, KEY_AXIS), tl.maximum(span.end - span.first, 0)
        return distance.to(tl.uint32) < tl.expand_dims(length, KEY_AXIS).to(tl.uint32)
    else:
        return key < tl.expand_dims(span.end, KEY_AXIS)


@triton.jit
def mask_rows(tensors, strides, sequence, head, query):
    return tensors.mask + head_offset(strides.mask, sequence, head) + query.to(tl.int64) * strides.mask.row


@triton.jit
def apply_entries(scores, rows, key, span, strides, KEY_AXIS: tl.constexpr, FAST: tl.constexpr):
    """Returns the scores plus what the mask's `rows` add in the spans, and HIDDEN where they hide a key."""
    columns = tl.expand_dims(key, 1 - KEY_AXIS).to(tl.int64) * strides.mask_column
    entries = _load_entries(tl.expand_dims(rows, KEY_AXIS) + columns, is_inside(span, key, KEY_AXIS, True))
    seen, added = decode(entries, tl.expand_dims(span.highest_hiding, KEY_AXIS))
    if entries.dtype != tl.uint8:
        scores += in_score_units(added, FAST)
    return tl.where(seen, scores, HIDDEN)
