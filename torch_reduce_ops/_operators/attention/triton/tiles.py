"""What attention's Triton kernels share: rows, masks, and the two kinds of arithmetic.

Where FAST is set, scores are in units of log2, `exp` is the GPU's own, and weights are rounded to the
operands' 16 bits for the tensor cores. Otherwise every step is as on the CPU.
"""

# mypy: disable-error-code="no-untyped-def"
import math

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.elementary import exp
from torch_reduce_ops._backends.triton.reducers import INTERPRETED, multiply, narrow, widen

from ..problem import BLOCK

KEY_BLOCK, HIDDEN = tl.constexpr(BLOCK), tl.constexpr(-math.inf)
SCAN = tl.constexpr(1024)  # Spans, or a mask's entries, that a loop reads at a time.
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOAD_8, _LOAD_16, _LOAD_32 = (
    tl.constexpr(
        f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; @p ld.global.u{bits} $0, [$1]; @!p mov.b32 $0, 0; }}"
    )
    for bits in (8, 16, 32)
)


@triton.jit
def as_float(bits):
    return tl.cast(bits, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def load_rows(starts, present, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Rows of SIZE elements, padded with zeros to WIDTH."""
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(starts[:, None] + columns, present[:, None] & (columns < SIZE), 0.0)


@triton.jit
def store_rows(starts, present, values, SIZE: tl.constexpr):
    """Adding 0 drops the sign of a zero, which would show how many hidden keys were skipped."""
    columns = tl.arange(0, values.shape[1])[None, :]
    rounded = narrow(values + 0.0, starts.dtype.element_ty)
    tl.store(starts[:, None] + columns, rounded, present[:, None] & (columns < SIZE))


@triton.jit
def products(left, right):
    """Of each row of one with each row of the other."""
    return dot(left, tl.trans(right), tl.zeros((left.shape[0], right.shape[0]), tl.float32))


@triton.jit
def add_weighted(total, weights, rows, FAST: tl.constexpr):
    if FAST:
        weights = narrow(weights, rows.dtype)
    return dot(weights, rows, total)


@triton.jit
def in_units(x, FAST: tl.constexpr):
    if FAST:
        x = multiply(x, tl.full(x.shape, _LOG2_E, tl.float32))
    return x


@triton.jit
def weight_of(x, FAST: tl.constexpr):
    if FAST:
        return tl.exp2(x)
    else:
        return exp(x)


@triton.jit
def _gather(entries, wanted):
    """`tl.load` with zeros elsewhere, in the scores' own layout. That would pull the softmax into its own."""
    DTYPE: tl.constexpr = entries.dtype.element_ty
    if INTERPRETED:
        return tl.load(entries, wanted, 0)
    else:
        BITS: tl.constexpr = DTYPE.primitive_bitwidth
        LOAD: tl.constexpr = _LOAD_8 if BITS == 8 else _LOAD_16 if BITS == 16 else _LOAD_32
        arguments = [entries.to(tl.int64), wanted.to(tl.int32)]
        word = tl.inline_asm_elementwise(LOAD, "=r,l,r", arguments, tl.uint32, True, 1)
        return word.to(tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.uint32).to(
            DTYPE, bitcast=True
        )


@triton.jit
def _meaning(entries):
    """Whether each key is seen, and what is added to its score."""
    if entries.dtype == tl.uint8:
        return entries != 0, tl.zeros(entries.shape, tl.float32)
    else:
        LARGEST_POWER: tl.constexpr = 2.0**15 if entries.dtype == tl.float16 else 2.0**127
        added = widen(entries, tl.float32)
        return (added > (2.0**-entries.dtype.fp_mantissa_width - 2) * LARGEST_POWER) | (added != added), added


@triton.jit
def read_spans(spans, queries, present, keys, reach, MASKED: tl.constexpr):
    """A query sees no key outside [first, end). If it is plain, it sees all those, with nothing added."""
    if MASKED:
        at = spans + 3 * queries.to(tl.int64)
        return tl.load(at, present, keys), tl.load(at + 1, present, 0), tl.load(at + 2, present, 1) != 0
    else:
        end = tl.where(present, tl.minimum(queries + reach, keys), 0)
        return tl.zeros_like(end), end, end >= 0


@triton.jit
def hide(scores, keys, first, end, plain, entries, MASKED: tl.constexpr, FAST: tl.constexpr):
    visible = keys < end
    if MASKED:
        visible = visible & (keys >= first)
        seen, added = _meaning(_gather(entries, visible & (plain == 0)))
        visible = visible & (seen | plain)
        if entries.dtype.element_ty != tl.uint8:
            scores += in_units(added, FAST)
    return tl.where(visible, scores, HIDDEN)


@triton.jit
def span_kernel(
    mask,
    spans,
    heads,
    queries,
    keys,
    reach,
    mask_batch,
    mask_head,
    mask_row,
    mask_column,
    HEIGHT: tl.constexpr,
):
    """Writes the three numbers of `read_spans` for each row of each mask."""
    queries, keys, reach = tl.cast(queries, tl.int32), tl.cast(keys, tl.int32), tl.cast(reach, tl.int32)
    tiles = tl.cdiv(queries, HEIGHT)
    matrix, top = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * HEIGHT
    rows = top + tl.arange(0, HEIGHT)
    starts = mask + matrix // heads * mask_batch + matrix % heads * mask_head + rows.to(tl.int64) * mask_row
    limits = tl.where(rows < queries, tl.minimum(rows + reach, keys), 0)[:, None]
    zeros = tl.zeros((HEIGHT, SCAN), tl.int32)
    first, end, plain = zeros + keys, zeros, zeros
    for begin in range(0, tl.minimum(top + HEIGHT - 1 + reach, keys), SCAN):
        places = begin + tl.arange(0, SCAN)[None, :]
        seen, added = _meaning(
            tl.load(starts[:, None] + places.to(tl.int64) * mask_column, places < limits, 0)
        )
        seen = seen & (places < limits)
        first, end = tl.minimum(first, tl.where(seen, places, keys)), tl.where(seen, places + 1, end)
        plain += (seen & (added == 0)).to(tl.int32)
    lowest, highest = tl.min(first, 1), tl.max(end, 1)
    at = spans + 3 * (matrix * queries + rows)
    tl.store(at, lowest, rows < queries)
    tl.store(at + 1, highest, rows < queries)
    tl.store(at + 2, (tl.sum(plain, 1) >= highest - lowest).to(tl.int32), rows < queries)
