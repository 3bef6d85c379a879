"""Prefixes of the fixed order in Triton."""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import whole
from torch_reduce_ops._backends.triton.reducers import _add, narrow
from torch_reduce_ops._backends.triton.trees import empty_stack, onto_stack, push
from torch_reduce_ops._core.recipe import CHUNK

_CHUNK = tl.constexpr(CHUNK)


@triton.jit
def _scan_tile(values, totals):
    """Along the second of three dims: Sklansky's scan, where `totals` are those of one level's subtrees."""
    HEIGHT: tl.constexpr = values.shape[0]
    COUNT: tl.constexpr = totals.shape[1]
    WIDTH: tl.constexpr = values.shape[2]
    if COUNT == 1:
        return values, totals
    else:
        pairs, is_upper = (
            tl.reshape(totals, (HEIGHT, COUNT // 2, 2, WIDTH)),
            tl.arange(0, 2)[None, None, :, None] == 1,
        )
        lower = tl.sum(tl.where(is_upper, 0, pairs), 2, keep_dims=True)
        addends = tl.reshape(tl.where(is_upper, lower, 0), (HEIGHT, COUNT, 1, WIDTH))
        added = tl.reshape(values, (HEIGHT, COUNT, values.shape[1] // COUNT, WIDTH)) + addends
        return _scan_tile(tl.reshape(added, values.shape), tl.sum(pairs, 2))


@triton.jit
def scan_kernel(
    input,
    carries,
    out,
    outer,
    length,
    inner,
    outer_stride,
    stride,
    inner_stride,
    splits,
    HEIGHT: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    LEVELS: tl.constexpr,
    VECTOR: tl.constexpr,
    IS_LAST_DIM: tl.constexpr,
    LIFT: tl.constexpr,
    SPLIT: tl.constexpr,
    ONLY_TOTALS: tl.constexpr,
):
    """A program takes HEIGHT times WIDTH lines, a tile at a time. If they are SPLIT, it takes one chunk."""
    if WIDTH == 1:
        length, stride = whole(length, VECTOR), 1 if VECTOR > 1 else stride
    else:
        inner, stride = whole(inner, VECTOR), whole(stride, VECTOR)
    split, blocks = tl.program_id(0).to(tl.int64) % splits, tl.cdiv(inner, WIDTH)
    band = tl.program_id(0).to(tl.int64) // splits * HEIGHT + tl.arange(0, HEIGHT)[:, None, None]
    matrix, column = band // blocks, band % blocks * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    inside = (matrix < outer) & (column < inner)
    input += whole(matrix * outer_stride, VECTOR) + (
        whole(column * inner_stride, VECTOR) if WIDTH == 1 else column
    )
    out += matrix * length if IS_LAST_DIM else matrix * length * inner + column
    carries += (split * outer + matrix) * inner + column
    carry = tl.zeros((HEIGHT, 1, WIDTH), carries.dtype.element_ty)
    if SPLIT and not ONLY_TOTALS:
        carry = tl.load(carries, inside, 0)

    # One more level than a chunk has: once that is filled, the chunk is whole.
    stack, begin = empty_stack(carry, LEVELS + 1), split * _CHUNK
    for start in range(begin, tl.minimum(begin + _CHUNK, length) if SPLIT else length, TILE):
        at = whole(start, TILE)
        places = at + tl.arange(0, TILE)[None, :, None]
        present, tiles = inside & (places < length), (at % _CHUNK // TILE).to(tl.int32)
        values = LIFT(tl.load(input + places * stride, present, 0), carry.dtype)
        values, total = _scan_tile(values, values)
        if not ONLY_TOTALS:
            prefixes = narrow(carry + onto_stack(stack[:LEVELS], values, tiles, _add), out.dtype.element_ty)
            tl.store(out + (places if IS_LAST_DIM else places * inner), prefixes, present)
        stack = push(stack, total, tiles, _add)
        carry = tl.where(tiles == _CHUNK // TILE - 1, carry + stack[LEVELS], carry)
    if ONLY_TOTALS:
        tl.store(carries, carry, inside)


@triton.jit
def _ahead(carries, at, chunks, lines, WIDTH: tl.constexpr, LOADS: tl.constexpr):
    totals = ()
    for load in tl.static_range(LOADS):
        chunk = at + load * WIDTH + tl.arange(0, WIDTH)
        totals += (tl.load(carries + chunk * lines, chunk < chunks, 0),)
    return totals


@triton.jit
def carry_kernel(carries, chunks, lines, WIDTH: tl.constexpr, LOADS: tl.constexpr):
    """Turns each chunk's total into the sum of those before it, from left to right. A warp takes a line."""
    carries, lanes = carries + tl.program_id(0), tl.arange(0, WIDTH)
    carry, ahead = (
        tl.zeros((WIDTH,), carries.dtype.element_ty),
        _ahead(carries, 0, chunks, lines, WIDTH, LOADS),
    )
    for at in range(0, chunks, LOADS * WIDTH):
        totals, ahead = ahead, _ahead(carries, at + LOADS * WIDTH, chunks, lines, WIDTH, LOADS)
        for load in tl.static_range(LOADS):
            before, chunk = carry, at + load * WIDTH + lanes
            for lane in tl.static_range(WIDTH):
                before = tl.where(lanes == lane, carry, before)
                carry = _add(carry, tl.gather(totals[load], tl.full((WIDTH,), lane, tl.int32), 0))
            tl.store(carries + chunk * lines, before, chunk < chunks)
