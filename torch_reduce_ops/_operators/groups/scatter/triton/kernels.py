"""The Triton kernels that put a scatter's entries in order, and the step that writes its totals."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import whole
from torch_reduce_ops._backends.triton.elementary import divide
from torch_reduce_ops._backends.triton.reducers import multiply, narrow, widen

# The options of `combine_into_target`. With BY_PLACE a group's number is its key, and not a sorted entry's.
BY_PLACE, MULTIPLIES, INCLUDES_SELF, AVERAGES = (tl.constexpr(1 << bit) for bit in range(4))


@triton.jit
def _place(index, places, WRAPS: tl.constexpr):
    index = index.to(tl.int64)
    return tl.where(index < 0, index + places, index) if WRAPS else index


@triton.jit
def order_kernel(
    index,
    keys,
    sources,
    offsets,
    count,
    entries,
    places,
    inner_lines,
    index_outer,
    index_inner,
    index_stride,
    values_outer,
    values_inner,
    values_stride,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    WRAPS: tl.constexpr,
    ONE_LINE: tl.constexpr,
    SORTS: tl.constexpr,
):
    """Gives each of `count` entries a key, which numbers its line and place, and the offset of its value.

    With SORTS it writes them in ascending order of the keys, and with `offsets` to the first entry of each
    one's group. It finds an entry's rank by comparing it with all the others of its line, which for a few
    thousand is quicker than the launches of a radix sort.
    """
    wanted = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    present, entry = wanted < count, tl.minimum(wanted, count - 1)
    line = tl.zeros((1, 1), tl.int64) if ONE_LINE else entry // entries
    position, outer, inner = entry - line * entries, line // inner_lines, line % inner_lines
    index += outer * index_outer + inner * index_inner
    place = _place(tl.load(index + position * index_stride), places, WRAPS)
    tl.device_assert((place >= 0) & (place < places), "redux: a scatter's index is out of bounds")
    if SORTS:
        own, own_position = place.to(tl.int32), position.to(tl.int32)
        lower, earlier = tl.zeros((BLOCK, STEP), tl.int32), tl.zeros((BLOCK, STEP), tl.int32)
        for first in range(0, tl.cast(entries, tl.int32), STEP):
            others = first + tl.arange(0, STEP)[None, :]
            loaded = tl.load(index + others.to(tl.int64) * index_stride, others < entries, 0)
            other = tl.where(others < entries, _place(loaded, places, WRAPS), places).to(tl.int32)
            lower += (other < own).to(tl.int32)
            earlier += ((other == own) & (others < own_position)).to(tl.int32)
        start = line * entries + tl.sum(lower, 1)[:, None]
        entry = tl.minimum(start + tl.sum(earlier, 1)[:, None], count - 1)
        tl.store(offsets + entry, start, present)
        tl.store(offsets + wanted + 1, wanted + 1, wanted + 1 == count)
    key = line * places + tl.minimum(tl.maximum(place, 0), places - 1)
    tl.store(keys + entry, key.to(keys.dtype.element_ty), present)
    source = outer * values_outer + inner * values_inner + position * values_stride
    tl.store(sources + entry, source.to(sources.dtype.element_ty), present)


@triton.jit
def combine_into_target(out, result, destination, VECTOR: tl.constexpr, OPTIONS: tl.constexpr):
    """The group kernel's last step for a scatter: combines each total with what its place holds."""
    total, size, group, matrix, column, inside = result
    keys, places, inner_lines, outer_line, inner_line, stride, outer_slice, inner_slice = destination
    key = group if BY_PLACE & OPTIONS else tl.load(keys + group, size > 0, 0).to(tl.int64)
    line = key // places
    offset = line // inner_lines * outer_line + line % inner_lines * inner_line + key % places * stride
    out += whole(offset + matrix * outer_slice, VECTOR) + (
        column * inner_slice if column.shape[1] == 1 else column
    )
    inside &= size > 0
    if INCLUDES_SELF & OPTIONS:
        held = widen(tl.load(out, inside, 0.0), total.dtype)
        total = multiply(held, total) if MULTIPLIES & OPTIONS else held - (tl.zeros_like(total) - total)
        size += 1
    if AVERAGES & OPTIONS:
        total = divide(total, tl.zeros_like(total) + size.to(total.dtype))
    tl.store(out, narrow(total, out.dtype.element_ty), inside)


@triton.jit
def _claim_slots(table, index, position, stride, places, slots, present, HASHED: tl.constexpr):
    """Leaves the last position of each place in that place's slot, and returns each entry's slot."""
    place = _place(tl.load(index + position * stride, present, 0), places, True)
    if HASHED:
        slot = ((place.to(tl.uint64) * 0x9E3779B97F4A7C15) >> 20).to(tl.int64) % slots
        searching = present
        while tl.max(searching.to(tl.int32)) > 0:
            # No slot holds -2, so the entries that have found theirs swap nothing.
            holder = tl.atomic_cas(
                table + slot, tl.where(searching, -1, -2).to(position.dtype), position, sem="relaxed"
            )
            taken = searching & (holder >= 0)
            searching = taken & (_place(tl.load(index + holder * stride, taken, 0), places, True) != place)
            slot = tl.where(searching, (slot + 1) % slots, slot)
    else:
        slot = tl.minimum(tl.maximum(place, 0), slots - 1)
    tl.atomic_max(table + slot, position, present, sem="relaxed")
    return slot


@triton.jit
def last_writes_kernel(
    index,
    table,
    out,
    outer,
    length,
    inner,
    outer_stride,
    stride,
    inner_stride,
    places,
    slots,
    BLOCK: tl.constexpr,
    HASHED: tl.constexpr,
    CLEARS: tl.constexpr,
    CLAIMS: tl.constexpr,
    READS: tl.constexpr,
):
    """Each line has `slots` of the table: one for each place, or with HASHED twice as many as entries.

    The three stages are launches of their own, unless one program takes all the entries. The atomics are on
    integers, and a maximum does not depend on their order.
    """
    POSITION: tl.constexpr = table.dtype.element_ty
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if CLEARS:
        for first in range(0, outer * inner * slots, tl.num_programs(0).to(tl.int64) * BLOCK):
            tl.store(
                table + first + entry, tl.full((BLOCK,), -1, POSITION), first + entry < outer * inner * slots
            )
        tl.debug_barrier()
    present = entry < outer * length * inner
    own = tl.where(present, entry, 0)
    matrix, position, column = own // (length * inner), own // inner % length, own % inner
    table += (matrix * inner + column) * slots
    if CLAIMS:
        index += matrix * outer_stride + column * inner_stride
        slot = _claim_slots(table, index, position.to(POSITION), stride, places, slots, present, HASHED)
        if not READS:
            tl.store(out + entry, slot, present)
        tl.debug_barrier()
    elif READS:
        slot = tl.load(out + entry, present, 0)
    if READS:
        tl.store(out + entry, tl.load(table + slot, present, 0, cache_modifier=".cg").to(tl.int64), present)
