"""The Triton kernel for one matrix product on sm_90, which tma.py plans.

TMA, that GPU's copy engine, fetches the operands' tiles through descriptors, and pads them with zeros. A
descriptor has its contiguous dim last. So it describes a row-major matrix (ALONG_COLUMNS) as it is, and a
column-major one (ALONG_ROWS) as its transpose.

The arithmetic is that of the general kernel (kernel.py). The shared dim is cut into *runs* of RUN elements.
Each run is accumulated from zero, and the runs' totals are added from left to right.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import narrow

from .kernel import ALONG_COLUMNS, ALONG_ROWS, RUN, tile_position, with_bias


@triton.jit
def _load(descriptor, row, column, LAYOUT: tl.constexpr):
    if ALONG_ROWS & LAYOUT:
        return tl.trans(descriptor.load([column, row]))
    else:
        return descriptor.load([row, column])


@triton.jit
def _store(descriptor, row, column, values, LAYOUT: tl.constexpr):
    """Stores a tile, in two halves if the descriptor's block is half as wide as the tile.

    TMA stores from shared memory, so halving a large tile leaves room there for another stage of operands.
    """
    if ALONG_ROWS & LAYOUT:
        _store(descriptor, column, row, tl.trans(values), ALONG_COLUMNS)
    elif values.shape[1] == descriptor.block_shape[1]:
        descriptor.store([row, column], values)
    else:
        HALF: tl.constexpr = values.shape[1] // 2
        first, second = tl.split(tl.permute(tl.reshape(values, (values.shape[0], 2, HALF)), (0, 2, 1)))
        descriptor.store([row, column], first)
        descriptor.store([row, column + HALF], second)


@triton.jit
def _run_total(
    operands,
    start,
    depth,
    total,
    DEPTH: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    TF32: tl.constexpr,
):
    """Returns a tile's totals over the run that begins at `start`. LEFT and RIGHT are the layouts."""
    left, right, row, column = operands
    # There is always a step. If the loop might not run, ptxas would serialize its tensor core instructions.
    for step in range(tl.maximum(tl.cdiv(tl.minimum(depth - start, RUN), DEPTH), 1)):
        k = start + step * DEPTH
        total = dot(_load(left, row, k, LEFT), _load(right, k, column, RIGHT), total, TF32)
    # The padding at the end depends on the tile. Adding 0.0 keeps it from showing in the sign of a zero.
    # Plain float32 reaches this kernel only if DEPTH divides `depth`, so it is never padded.
    return total if left.dtype == tl.float32 and not TF32 else total + 0.0


@triton.jit
def tma_kernel(
    left,
    right,
    out,
    bias,
    rows,
    columns,
    depth,
    bias_row_stride,
    bias_column_stride,
    out_row_stride,
    out_column_stride,
    HEIGHT: tl.constexpr,  # A tile is HEIGHT by WIDTH, and walks the shared dim in steps of DEPTH.
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,  # Tiles are numbered column by column, within bands of this many rows of tiles.
    LEFT: tl.constexpr,  # LEFT, RIGHT and OUT are each ALONG_ROWS or ALONG_COLUMNS.
    RIGHT: tl.constexpr,
    OUT: tl.constexpr,  # 0 if `out` is a plain pointer, and not a descriptor.
    BIAS_DIMS: tl.constexpr,  # The dims along which the bias varies, or 0 if there is no bias.
    TF32: tl.constexpr,  # 0, or how `dot` rounds the operands to TF32.
    MANY_RUNS: tl.constexpr,  # Whether the shared dim has more than one run.
    PERSISTENT: tl.constexpr,  # Whether a program fetches its next tile's operands while it finishes a tile.
    PDL: tl.constexpr,  # Programmatic dependent launch: whether it may start before the previous kernel ends.
):
    """Computes `left @ right + bias`. Of n programs, program p takes the tiles p, p + n, p + 2n and so on."""
    rows, columns, depth = tl.cast(rows, tl.int32), tl.cast(columns, tl.int32), tl.cast(depth, tl.int32)
    tiles_down, tiles_across = tl.cdiv(rows, HEIGHT), tl.cdiv(columns, WIDTH)
    begin_launch(0, PDL)  # Wait for the previous kernel.
    # This always equals `tile`. With a separate counter, the stores do not depend on the pipelined loads.
    stored_tile = tl.program_id(0)
    for tile in tl.range(tl.program_id(0), tiles_down * tiles_across, tl.num_programs(0), flatten=PERSISTENT):
        tile_row, tile_column = tile_position(tile, tiles_down, tiles_across, BAND)
        operands = left, right, tile_row * HEIGHT, tile_column * WIDTH
        zeros = tl.zeros((HEIGHT, WIDTH), tl.float32)
        total = _run_total(operands, 0, depth, zeros, DEPTH, LEFT, RIGHT, TF32)
        if MANY_RUNS:
            for start in range(RUN, depth, RUN):
                total += _run_total(operands, start, depth, zeros, DEPTH, LEFT, RIGHT, TF32)

        tile_row, tile_column = tile_position(stored_tile, tiles_down, tiles_across, BAND)
        stored_tile += tl.num_programs(0)
        i = tile_row * HEIGHT + tl.arange(0, HEIGHT)[:, None]
        j = tile_column * WIDTH + tl.arange(0, WIDTH)[None, :]
        # Positions outside the matrix read the bias at its edge.
        bias_i, bias_j = tl.minimum(i, rows - 1).to(tl.int64), tl.minimum(j, columns - 1).to(tl.int64)
        total = with_bias(total, bias, bias_i, bias_j, (bias_row_stride, bias_column_stride), BIAS_DIMS)
        if OUT:
            _store(out, tile_row * HEIGHT, tile_column * WIDTH, narrow(total, left.dtype), OUT)
        else:
            offsets = i.to(tl.int64) * out_row_stride + j.to(tl.int64) * out_column_stride
            tl.store(out + offsets, narrow(total, left.dtype), (i < rows) & (j < columns))
