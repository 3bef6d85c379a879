"""Which keys each query sees, for attention's Triton kernels.

A query's *span* is three numbers: `first`, `end` and `is_plain`. The query sees no key outside [first, end).
The span is *plain* if the query sees every key inside it with nothing added to its score, so that the mask
need not be read again. For example:

    mask row 0 1 1 1 0    first = 1, end = 4, plain
    mask row 0 1 0 1 0    first = 1, end = 4, not plain
    mask row 0 0 0 0 0    first = keys, end = 0, plain

With a mask, `span_kernel` finds the spans before the other kernels run. Without one, they follow from
`causal_offset`: query i may see key j only if j < i + causal_offset.
"""

# mypy: disable-error-code="no-untyped-def"
import math

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.reducers import INTERPRETED, widen

from .arithmetic import in_score_units

HIDDEN = tl.constexpr(-math.inf)  # The score of a key that is not seen.
SCAN_WIDTH = tl.constexpr(1024)  # How many spans, or entries of a mask, a loop reads at a time.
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


@triton.jit
def _decode(entries):
    """Returns, for each entry of a mask, whether its key is seen and what is added to its score."""
    if entries.dtype == tl.uint8:
        return entries != 0, tl.zeros(entries.shape, tl.float32)
    else:
        # LOWEST is the dtype's lowest finite value, which hides a key just as -inf does.
        LARGEST_POWER: tl.constexpr = 2.0**15 if entries.dtype == tl.float16 else 2.0**127
        LOWEST: tl.constexpr = (2.0**-entries.dtype.fp_mantissa_width - 2) * LARGEST_POWER
        added = widen(entries, tl.float32)
        return (added > LOWEST) | (added != added), added  # A NaN hides nothing.


@triton.jit
def read_spans(spans, query_index, present, keys, causal_offset, MASKED: tl.constexpr):
    """Returns `first`, `end` and `is_plain` for some queries of one head.

    `present` is false for the rows that only pad a tile, and those get an empty span.
    """
    if MASKED:
        span = spans + 3 * query_index.to(tl.int64)
        return tl.load(span, present, keys), tl.load(span + 1, present, 0), tl.load(span + 2, present, 1) != 0
    else:
        end = tl.where(present, tl.minimum(query_index + causal_offset, keys), 0)
        return tl.zeros_like(end), end, end >= 0  # Every span is plain.


@triton.jit
def apply_mask(scores, key_index, span, mask_pointers, MASKED: tl.constexpr, FAST: tl.constexpr):
    """Returns the scores plus what the mask adds, and HIDDEN where a key is not seen."""
    first, end, is_plain = span
    visible = key_index < end
    if MASKED:
        visible = visible & (key_index >= first)
        seen, added = _decode(_load_entries(mask_pointers, visible & (is_plain == 0)))
        visible = visible & (seen | is_plain)
        if mask_pointers.dtype.element_ty != tl.uint8:
            scores += in_score_units(added, FAST)
    return tl.where(visible, scores, HIDDEN)


@triton.jit
def span_kernel(
    mask,
    spans,
    mask_heads,  # 1 if all heads share the mask.
    queries,
    keys,
    causal_offset,
    mask_batch_stride,
    mask_head_stride,
    mask_row_stride,
    mask_column_stride,
    HEIGHT: tl.constexpr,  # The rows of the mask per program.
):
    """Writes the span of every row of the mask. A program's threads share the columns of HEIGHT rows."""
    queries, keys = tl.cast(queries, tl.int32), tl.cast(keys, tl.int32)
    causal_offset = tl.cast(causal_offset, tl.int32)
    tiles = tl.cdiv(queries, HEIGHT)
    matrix, first_row = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * HEIGHT
    rows = first_row + tl.arange(0, HEIGHT)
    mask = mask + matrix // mask_heads * mask_batch_stride + matrix % mask_heads * mask_head_stride
    mask += rows.to(tl.int64) * mask_row_stride
    causal_end = tl.where(rows < queries, tl.minimum(rows + causal_offset, keys), 0)[:, None]
    zeros = tl.zeros((HEIGHT, SCAN_WIDTH), tl.int32)
    firsts, ends, plain_counts = zeros + keys, zeros, zeros
    for begin in range(0, tl.minimum(first_row + HEIGHT - 1 + causal_offset, keys), SCAN_WIDTH):
        key_index = begin + tl.arange(0, SCAN_WIDTH)[None, :]
        entries = tl.load(
            mask[:, None] + key_index.to(tl.int64) * mask_column_stride, key_index < causal_end, 0
        )
        seen, added = _decode(entries)
        seen = seen & (key_index < causal_end)
        firsts = tl.minimum(firsts, tl.where(seen, key_index, keys))
        ends = tl.where(seen, key_index + 1, ends)
        plain_counts += (seen & (added == 0)).to(tl.int32)
    first, end = tl.min(firsts, 1), tl.max(ends, 1)
    span = spans + 3 * (matrix * queries + rows)
    tl.store(span, first, rows < queries)
    tl.store(span + 1, end, rows < queries)
    # A span is plain if all of its keys were counted as seen with nothing added.
    tl.store(span + 2, (tl.sum(plain_counts, 1) >= end - first).to(tl.int32), rows < queries)
