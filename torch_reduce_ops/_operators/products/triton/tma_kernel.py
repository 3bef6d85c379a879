"""One matrix product on sm_90, whose copy engine, TMA, fetches the operands. It pads them with zeros."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import narrow

from ..problem import RUN
from .kernel import ALONG_COLUMNS, ALONG_ROWS, place_of, with_bias

_RUN = tl.constexpr(RUN)


@triton.jit
def _load(matrix, row, column, LAYOUT: tl.constexpr):
    if ALONG_ROWS & LAYOUT:
        return tl.trans(matrix.load([column, row]))
    else:
        return matrix.load([row, column])


@triton.jit
def _store(matrix, row, column, values, LAYOUT: tl.constexpr):
    """A wide tile goes in halves, which leaves shared memory for another stage of operands."""
    if ALONG_ROWS & LAYOUT:
        _store(matrix, column, row, tl.trans(values), ALONG_COLUMNS)
    elif values.shape[1] == matrix.block_shape[1]:
        matrix.store([row, column], values)
    else:
        HALF: tl.constexpr = values.shape[1] // 2
        first, second = tl.split(tl.permute(tl.reshape(values, (values.shape[0], 2, HALF)), (0, 2, 1)))
        matrix.store([row, column], first)
        matrix.store([row, column + HALF], second)


@triton.jit
def _run_total(source, start, depth, total, DEPTH: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr):
    left, right, row, column = source
    # If the loop might not run, ptxas serializes wgmma.
    for step in range(tl.maximum(tl.cdiv(tl.minimum(depth - start, _RUN), DEPTH), 1)):
        at = start + step * DEPTH
        total = dot(_load(left, row, at, LEFT), _load(right, at, column, RIGHT), total)
    # How many zeros came last depends on the tile, so the sign of a zero may not. float32 gets none.
    return total if left.dtype == tl.float32 else total + 0.0


@triton.jit
def tma_kernel(
    left,
    right,
    out,
    bias,
    rows,
    columns,
    depth,
    bias_row,
    bias_column,
    out_row,
    out_column,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    OUT: tl.constexpr,
    BIAS: tl.constexpr,
    MANY_RUNS: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PDL: tl.constexpr,
):
    """A PERSISTENT program fetches its next tile's operands early. OUT is 0 if `out` is a plain pointer."""
    rows, columns, depth = tl.cast(rows, tl.int32), tl.cast(columns, tl.int32), tl.cast(depth, tl.int32)
    down, across = tl.cdiv(rows, HEIGHT), tl.cdiv(columns, WIDTH)
    begin_launch(0, PDL)
    finished = tl.program_id(0)  # A counter of its own frees the stores from the loads' pipeline.
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=PERSISTENT):
        row, column = place_of(tile, down, across, BAND)
        source, zeros = (left, right, row * HEIGHT, column * WIDTH), tl.zeros((HEIGHT, WIDTH), tl.float32)
        total = _run_total(source, 0, depth, zeros, DEPTH, LEFT, RIGHT)
        if MANY_RUNS:
            for start in range(_RUN, depth, _RUN):
                total += _run_total(source, start, depth, zeros, DEPTH, LEFT, RIGHT)

        row, column = place_of(finished, down, across, BAND)
        finished += tl.num_programs(0)
        i, j = row * HEIGHT + tl.arange(0, HEIGHT)[:, None], column * WIDTH + tl.arange(0, WIDTH)[None, :]
        own_rows, own_columns = tl.minimum(i, rows - 1).to(tl.int64), tl.minimum(j, columns - 1).to(tl.int64)
        total = with_bias(total, bias, own_rows, own_columns, bias_row, bias_column, BIAS)
        if OUT:
            _store(out, row * HEIGHT, column * WIDTH, narrow(total, left.dtype), OUT)
        else:
            places = i.to(tl.int64) * out_row + j.to(tl.int64) * out_column
            tl.store(out + places, narrow(total, left.dtype), (i < rows) & (j < columns))
