"""Combines the partials of each row: the tree within a chunk, then the chunks from left to right."""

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
    partials, first, end, fill, COMBINE: tl.constexpr, PER_CHUNK: tl.constexpr, TILES: tl.constexpr
):
    """A tuple of TILES tiles, each with a chunk's total in every lane."""
    places = tl.arange(0, _LANES) * PER_CHUNK
    tiles = ()
    for tile in tl.static_range(TILES):
        start = first + tile * _LANES * PER_CHUNK
        left = tl.maximum(tl.minimum(end - start, _LANES * PER_CHUNK), 0).to(tl.int32)
        totals, _ = load_unrolled(
            partials + start + places,
            1,
            places,
            left,
            True,
            fill,
            0,
            PER_CHUNK,
            widen,
            COMBINE,
            False,
            fill.dtype,
        )
        tiles = tiles + (totals,)  # noqa: RUF005  (Triton cannot unpack into a tuple)
    return tiles


@triton.jit
def fold_kernel(
    out,
    partials,
    partial_indices,
    inner,
    length,
    out_outer_stride,
    out_inner_stride,
    splits,
    first,
    end,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    ORDERED: tl.constexpr,
    INDEXED: tl.constexpr,
    IDENTITY: tl.constexpr,
    PDL: tl.constexpr,
    PER_CHUNK: tl.constexpr,
    TILES: tl.constexpr,
):
    """One warp folds a row's splits [first, end).

    A launch that stops short of the row's end leaves the running total in its last partial, for the
    next to start from.
    """
    ACC: tl.constexpr = partials.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    partials += row * splits
    fill = tl.full((1,), IDENTITY, ACC)
    start = tl.cast(first, tl.int64)
    begin_fold(PDL)

    if ORDERED:
        lanes = tl.zeros((_LANES,), tl.int32)
        total = tl.load(partials + start - 1 + lanes, start + lanes > 0, fill)
        index = lanes
        tiles = _load_chunks(partials, start, end, fill, COMBINE, PER_CHUNK, TILES)
        while start < end:
            start += TILES * _LANES * PER_CHUNK
            # This is the one serial step of a long sum, so the next values are fetched meanwhile.
            next_tiles = _load_chunks(partials, start, end, fill, COMBINE, PER_CHUNK, TILES)
            if length > 0:  # Always so. The branch keeps the compiler from putting the loads off.
                for tile in tl.static_range(TILES):
                    for lane in tl.static_range(_LANES):
                        total = COMBINE(total, tl.gather(tiles[tile], lanes + lane, 0))
            tiles = next_tiles
    else:
        lanes = tl.zeros((1,), tl.int32)
        total = fill
        index = tl.zeros((1,), tl.int64)
        while start < end:
            places = start + tl.arange(0, _UNORDERED_TILE)[None, :]
            values = tl.load(partials + places, places < end, fill[None, :])
            indices = (
                tl.load(partial_indices + row * splits + places, places < end, length) if INDEXED else places
            )
            subtree, place = reduce_tile(values, indices, COMBINE, False, INDEXED)
            total, index = combine(total, index, subtree, place, COMBINE, INDEXED)
            start += _UNORDERED_TILE

    first_lane = tl.arange(0, lanes.shape[0]) == 0
    if end < splits:
        tl.store(partials + end - 1 + lanes, total, first_lane)
    else:
        offset = row // inner * out_outer_stride + row % inner * out_inner_stride
        store_result(out + offset + lanes, total, index, length, first_lane, FINISH, INDEXED)
