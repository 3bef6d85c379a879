"""The Triton kernels of the scan. `__init__.py` lists the launches.

The input is (outer, length, inner), and each line, `input[o, :, i]`, is scanned by itself. A band is a few
lines with neighbouring values of `i`.

Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary tree, and the
chunks' totals are added from left to right. A subtree is an aligned power of two of a chunk's elements, or
their sum.
"""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.reducers import add, narrow
from torch_reduce_ops._backends.triton.trees import empty_stack, push, stack_total
from torch_reduce_ops._core.recipe import CHUNK

_CHUNK = tl.constexpr(CHUNK)


@triton.jit
def _scan_tile(values, totals):
    """Returns the prefixes of a tile along the second of its three dims, and the tile's total.

    This is Sklansky's scan. `values` are already scanned within the subtrees of one level, whose sums are
    `totals`. Each call pairs those subtrees, and adds the lower one's total to the upper one's elements.
    So [a, b, c, d] becomes [a, a+b, c, c+d], and then [a, a+b, (a+b)+c, (a+b)+(c+d)]. The first call
    passes the tile as both arguments.
    """
    HEIGHT: tl.constexpr = values.shape[0]
    SUBTREES: tl.constexpr = totals.shape[1]
    WIDTH: tl.constexpr = values.shape[2]
    if SUBTREES == 1:
        return values, totals
    else:
        pairs = tl.reshape(totals, (HEIGHT, SUBTREES // 2, 2, WIDTH))
        is_upper = tl.arange(0, 2)[None, None, :, None] == 1
        lower_total = tl.sum(tl.where(is_upper, 0, pairs), 2, keep_dims=True)
        addends = tl.reshape(tl.where(is_upper, lower_total, 0), (HEIGHT, SUBTREES, 1, WIDTH))
        added = tl.reshape(values, (HEIGHT, SUBTREES, values.shape[1] // SUBTREES, WIDTH)) + addends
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
    TILE: tl.constexpr,  # A power of two, and at most a chunk.
    WIDTH: tl.constexpr,
    LEVELS: tl.constexpr,  # The height of the tree over a chunk's tiles, or 0 if a line fits in one tile.
    VECTOR: tl.constexpr,  # The elements per load. `aligned` tells the compiler what is a multiple of it.
    IS_LAST_DIM: tl.constexpr,
    LIFT: tl.constexpr,  # The function that converts an element to the type of the sums.
    SPLIT: tl.constexpr,
    ONLY_TOTALS: tl.constexpr,
):
    """Writes the prefixes of each line to `out`.

    A program takes HEIGHT bands of WIDTH neighbouring lines, and walks along them TILE elements at a time.
    With SPLIT it takes only one chunk of them, and starts from that chunk's entry in `carries`, which has the
    shape (chunks, lines). With ONLY_TOTALS it writes its chunk's total there instead, and no prefixes.
    """
    if WIDTH == 1:
        length, stride = aligned(length, VECTOR), 1 if VECTOR > 1 else stride
    else:
        inner, stride = aligned(inner, VECTOR), aligned(stride, VECTOR)
    split, bands_per_row = tl.program_id(0).to(tl.int64) % splits, tl.cdiv(inner, WIDTH)
    band = tl.program_id(0).to(tl.int64) // splits * HEIGHT + tl.arange(0, HEIGHT)[:, None, None]
    outer_index = band // bands_per_row
    column = band % bands_per_row * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    line_mask = (outer_index < outer) & (column < inner)
    outer_offset = aligned(outer_index * outer_stride, VECTOR)
    input += outer_offset + (aligned(column * inner_stride, VECTOR) if WIDTH == 1 else column)
    out += outer_index * length if IS_LAST_DIM else outer_index * length * inner + column
    carries += (split * outer + outer_index) * inner + column
    carry = tl.zeros((HEIGHT, 1, WIDTH), carries.dtype.element_ty)  # The sum of the earlier chunks.
    if SPLIT and not ONLY_TOTALS:
        carry = tl.load(carries, line_mask, 0)

    # The stack holds the finished subtrees of this chunk: if bit k of `earlier_tiles` is set, level k holds
    # the sum of 2^k tiles. Its extra level receives the whole chunk's total.
    stack, begin = empty_stack(carry, LEVELS + 1), split * _CHUNK
    for start in range(begin, tl.minimum(begin + _CHUNK, length) if SPLIT else length, TILE):
        tile_start = aligned(start, TILE)
        positions = tile_start + tl.arange(0, TILE)[None, :, None]
        mask, earlier_tiles = line_mask & (positions < length), (tile_start % _CHUNK // TILE).to(tl.int32)
        values = LIFT(tl.load(input + positions * stride, mask, 0), carry.dtype)
        within_tile, total = _scan_tile(values, values)
        if not ONLY_TOTALS:
            within_chunk = stack_total(stack[:LEVELS], within_tile, earlier_tiles, add)
            prefixes = narrow(carry + within_chunk, out.dtype.element_ty)
            tl.store(out + (positions if IS_LAST_DIM else positions * inner), prefixes, mask)
        stack = push(stack, total, earlier_tiles, add)
        carry = tl.where(earlier_tiles == _CHUNK // TILE - 1, carry + stack[LEVELS], carry)
    if ONLY_TOTALS:
        tl.store(carries, carry, line_mask)


@triton.jit
def _load_totals(carries, first_chunk, chunks, lines, WIDTH: tl.constexpr, LOADS: tl.constexpr):
    """Returns a tuple of LOADS vectors, with the totals of WIDTH chunks in each."""
    totals = ()
    for load in tl.static_range(LOADS):
        chunk = first_chunk + load * WIDTH + tl.arange(0, WIDTH)
        totals += (tl.load(carries + chunk * lines, chunk < chunks, 0),)
    return totals


@triton.jit
def carry_kernel(carries, chunks, lines, WIDTH: tl.constexpr, LOADS: tl.constexpr):
    """Replaces each chunk's total with the sum of those before it, added from left to right.

    One warp takes a line, and WIDTH is its number of lanes. Each lane loads one chunk's total. Then all lanes
    add every total in turn, while the next loads are in flight, and each keeps the sum before its own chunk.
    """
    carries, lanes = carries + tl.program_id(0), tl.arange(0, WIDTH)
    carry = tl.zeros((WIDTH,), carries.dtype.element_ty)
    next_totals = _load_totals(carries, 0, chunks, lines, WIDTH, LOADS)
    for first_chunk in range(0, chunks, LOADS * WIDTH):
        totals = next_totals
        next_totals = _load_totals(carries, first_chunk + LOADS * WIDTH, chunks, lines, WIDTH, LOADS)
        for load in tl.static_range(LOADS):
            own_carry, chunk = carry, first_chunk + load * WIDTH + lanes
            for lane in tl.static_range(WIDTH):
                own_carry = tl.where(lanes == lane, carry, own_carry)
                carry = add(carry, tl.gather(totals[load], tl.full((WIDTH,), lane, tl.int32), 0))
            tl.store(carries + chunk * lines, own_carry, chunk < chunks)
