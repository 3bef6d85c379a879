"""The Triton code that begins and ends a scatter.

A scatter combines values into a *target* along one dim. An *entry* is one element of the index, and its
*destination* is the position that it names along that dim. Along the other dims, *lines* each have their own
entries, and *slices* share the same ones:

    call                                  index    values   lines   entries per line   slices
    target.scatter_add(1, index, values)  (3, 5)   (3, 5)   3       5                  1
    target.index_add(0, index, values)    (5,)     (5, 8)   1       5                  8

`order_kernel` gives each entry a *key*, which is `line * destinations + destination`, and a *source*, which
is the offset of its value in memory. Once they are sorted, the entries with the same key are a *group*. The
kernel for groups (`groups/triton/kernels.py`) reduces each group, and calls `combine_into_target` with its
total.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.elementary import divide
from torch_reduce_ops._backends.triton.reducers import multiply, narrow, widen

# The flags of `combine_into_target`. With GROUP_IS_KEY, group g has the key g, and otherwise `keys[g]`.
# MULTIPLIES is for a product, INCLUDES_SELF counts the target's old value, and AVERAGES is for a mean.
GROUP_IS_KEY, MULTIPLIES, INCLUDES_SELF, AVERAGES = (tl.constexpr(1 << bit) for bit in range(4))


@triton.jit
def to_destination(index, destinations, WRAPS: tl.constexpr):
    """Returns an index as int64. With WRAPS, a negative one counts from the end."""
    index = index.to(tl.int64)
    return tl.where(index < 0, index + destinations, index) if WRAPS else index


@triton.jit
def order_kernel(
    index,
    keys,
    sources,
    offsets,
    count,  # The entries of all lines, which must be at least 1.
    line_length,  # The entries per line.
    destinations,
    inner_lines,  # Lines lie along two dims, outer and inner. This is the inner one's size.
    index_outer_stride,
    index_inner_stride,
    index_stride,
    values_outer_stride,
    values_inner_stride,
    values_stride,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    WRAPS: tl.constexpr,
    ONE_LINE: tl.constexpr,
    SORTS: tl.constexpr,
):
    """Checks each of `count` entries, and writes its key and its source. A program takes BLOCK entries.

    With SORTS it writes them in ascending order of the keys. It also writes one offset per entry, not per
    group, and a final one: `offsets[i]` is where the group of sorted entry `i` starts. The destinations
    [9, 4, 4] go to the places [2, 0, 1], with the offsets [0, 0, 2, 3]. Read as ranges, those are [0, 0),
    [0, 2) and [2, 3): a group's last entry spans the whole group, and its other entries span nothing.

    It finds an entry's place by comparing it with all the others of its line, STEP at a time. For a few
    thousand entries, that is quicker than the launches of a radix sort. SORTS needs `destinations < 2**31`.
    """
    # Slots past the end repeat the last entry, and store nothing.
    slot = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    mask, entry = slot < count, tl.minimum(slot, count - 1)
    line = tl.zeros((1, 1), tl.int64) if ONE_LINE else entry // line_length
    position, outer, inner = entry - line * line_length, line // inner_lines, line % inner_lines
    index += outer * index_outer_stride + inner * index_inner_stride
    destination = to_destination(tl.load(index + position * index_stride), destinations, WRAPS)
    in_bounds = (destination >= 0) & (destination < destinations)
    tl.device_assert(in_bounds, "redux: a scatter's index is out of bounds")
    if SORTS:
        own, own_position = destination.to(tl.int32), position.to(tl.int32)
        # These count the entries with a lower destination, and the earlier ones with the same.
        lower, earlier = tl.zeros((BLOCK, STEP), tl.int32), tl.zeros((BLOCK, STEP), tl.int32)
        for first in range(0, tl.cast(line_length, tl.int32), STEP):
            others = first + tl.arange(0, STEP)[None, :]
            loaded = tl.load(index + others.to(tl.int64) * index_stride, others < line_length, 0)
            other = tl.where(others < line_length, to_destination(loaded, destinations, WRAPS), destinations)
            other = other.to(tl.int32)
            lower += (other < own).to(tl.int32)
            earlier += ((other == own) & (others < own_position)).to(tl.int32)
        group_start = line * line_length + tl.sum(lower, 1)[:, None]
        entry = tl.minimum(group_start + tl.sum(earlier, 1)[:, None], count - 1)
        tl.store(offsets + entry, group_start, mask)
        tl.store(offsets + slot + 1, slot + 1, slot + 1 == count)  # The last offset is `count`.
    # Whatever the index holds, the key stays inside the target.
    key = line * destinations + tl.minimum(tl.maximum(destination, 0), destinations - 1)
    tl.store(keys + entry, key.to(keys.dtype.element_ty), mask)
    source = outer * values_outer_stride + inner * values_inner_stride + position * values_stride
    tl.store(sources + entry, source.to(sources.dtype.element_ty), mask)


@triton.jit
def combine_into_target(out, result, out_layout, VECTOR: tl.constexpr, OPTIONS: tl.constexpr):
    """Combines each group's total into the target `out`.

    The kernel for groups takes the function that writes its results as a parameter, STORE, and a scatter
    passes this one. `total` is a tile of (groups, neighbouring inner slices).
    """
    total, group_length, group, outer_slice, inner_slice, mask = result
    keys, destinations, inner_lines, strides = out_layout
    outer_line_stride, inner_line_stride, stride, outer_slice_stride, inner_slice_stride = strides
    key = group if GROUP_IS_KEY & OPTIONS else tl.load(keys + group, group_length > 0, 0).to(tl.int64)
    line = key // destinations
    line_offset = line // inner_lines * outer_line_stride + line % inner_lines * inner_line_stride
    # `aligned` changes no value. It tells the compiler that the offset is a multiple of VECTOR elements.
    row_offset = aligned(line_offset + key % destinations * stride + outer_slice * outer_slice_stride, VECTOR)
    # A tile is wider than one slice only where the inner slices are contiguous, so it then needs no stride.
    out += row_offset + (inner_slice * inner_slice_stride if inner_slice.shape[1] == 1 else inner_slice)
    mask &= group_length > 0
    if INCLUDES_SELF & OPTIONS:
        old = widen(tl.load(out, mask, 0.0), total.dtype)
        # `old - (0 - total)` equals `old + total`, except that it keeps an old -0.0 where the total is +0.0.
        total = multiply(old, total) if MULTIPLIES & OPTIONS else old - (tl.zeros_like(total) - total)
        group_length += 1
    if AVERAGES & OPTIONS:
        total = divide(total, tl.zeros_like(total) + group_length.to(total.dtype))
    tl.store(out, narrow(total, out.dtype.element_ty), mask)
