"""The Triton kernel that combines the partial totals of each long row. One warp takes one row.

reduce_kernel.py has cut each row into *splits*, and reduced each split to a *partial* (../splits.py).

ORDERED is set for a float sum or product, which must add each *chunk* of 8192 elements as a binary tree, and
then the chunks from left to right. Each lane makes the tree over the splits of one chunk. All lanes then
combine those totals from left to right, so each holds the same running total. Any other reduction takes its
partials in tiles. INDEXED is set for argmax and argmin.

A launch that stops short of the row's end leaves the running total in its last partial, and the next launch
starts from that.
"""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.pdl import begin_fold
from torch_reduce_ops._backends.triton.reducers import widen
from torch_reduce_ops._backends.triton.trees import combine, load_unrolled, reduce_tile, store_result

_LANES = tl.constexpr(32)
_UNORDERED_TILE = tl.constexpr(512)


@triton.jit
def _load_chunks(
    partials, first, end, identity, COMBINE: tl.constexpr, PER_CHUNK: tl.constexpr, TILES: tl.constexpr
):
    """Returns a tuple of TILES tiles from split `first` on. Each lane of a tile has one chunk's total."""
    ACC: tl.constexpr = identity.dtype
    positions = tl.arange(0, _LANES) * PER_CHUNK
    tiles = ()
    for tile in tl.static_range(TILES):
        start = first + tile * _LANES * PER_CHUNK
        remaining = tl.maximum(tl.minimum(end - start, _LANES * PER_CHUNK), 0).to(tl.int32)
        pointers = partials + start + positions
        # The literal arguments are stride=1, mask=True, FIRST=0 and INDEXED=False.
        totals, _ = load_unrolled(
            pointers, 1, positions, remaining, True, identity, 0, PER_CHUNK, widen, COMBINE, False, ACC
        )
        tiles += (totals,)
    return tiles


@triton.jit
def fold_kernel(
    out,
    partials,  # A contiguous [row][split] of accumulators.
    partial_indices,  # The same for the indices of argmax and argmin.
    inner,
    length,
    out_outer_stride,
    out_inner_stride,
    splits,
    first,  # This launch takes the splits from `first` up to `end`.
    end,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    ORDERED: tl.constexpr,
    INDEXED: tl.constexpr,
    IDENTITY: tl.constexpr,
    PDL: tl.constexpr,
    PER_CHUNK: tl.constexpr,  # The splits in a chunk.
    TILES: tl.constexpr,  # How many tiles of 32 chunks are loaded ahead.
):
    ACC: tl.constexpr = partials.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    partials += row * splits
    identity = tl.full((1,), IDENTITY, ACC)
    start = tl.cast(first, tl.int64)
    begin_fold(PDL)

    if ORDERED:
        zeros = tl.zeros((_LANES,), tl.int32)  # Adding this gives a scalar the shape of `total`.
        # Continue from the previous launch's running total, if there was one.
        total = tl.load(partials + start - 1 + zeros, start + zeros > 0, identity)
        index = zeros
        tiles = _load_chunks(partials, start, end, identity, COMBINE, PER_CHUNK, TILES)
        while start < end:
            start += TILES * _LANES * PER_CHUNK
            # This is the one serial step of a long sum, so the next values are fetched meanwhile.
            next_tiles = _load_chunks(partials, start, end, identity, COMBINE, PER_CHUNK, TILES)
            if length > 0:  # This is always true. The branch keeps the compiler from delaying the loads.
                for tile in tl.static_range(TILES):
                    for lane in tl.static_range(_LANES):
                        total = COMBINE(total, tl.gather(tiles[tile], zeros + lane, 0))
            tiles = next_tiles
    else:
        zeros = tl.zeros((1,), tl.int32)
        total = identity
        index = tl.zeros((1,), tl.int64)
        while start < end:
            split = start + tl.arange(0, _UNORDERED_TILE)[None, :]
            values = tl.load(partials + split, split < end, identity[None, :])
            indices = (
                tl.load(partial_indices + row * splits + split, split < end, length) if INDEXED else split
            )
            # The literal argument is ORDERED=False.
            tile_total, tile_index = reduce_tile(values, indices, COMBINE, False, INDEXED)
            total, index = combine(total, index, tile_total, tile_index, COMBINE, INDEXED)
            start += _UNORDERED_TILE

    first_lane = tl.arange(0, zeros.shape[0]) == 0
    if end < splits:
        tl.store(partials + end - 1 + zeros, total, first_lane)
    else:
        offset = row // inner * out_outer_stride + row % inner * out_inner_stride
        store_result(out + offset + zeros, total, index, length, first_lane, FINISH, INDEXED)
