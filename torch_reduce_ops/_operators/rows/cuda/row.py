"""Plans csrc/cuda/rows/row.cuh, which holds aligned rows in registers."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cuda import tuning
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, SmallDivisor, launch_config, small_divisor
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.geometry import (
    VECTOR_BYTES,
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import NORMS, Formula, Rows
from .launch import MOST_THREADS, Launch, most_shared_bytes


@mirrors("cuda/rows/params.h")
class RowParams(NamedTuple):
    config: LaunchConfig
    rows: Rows
    stripes: int
    steps: int
    rows_ahead: int
    term_vectors: SmallDivisor


def _most_stripes(rows: Rows) -> int:
    """As the kernel is compiled."""
    width = VECTOR_BYTES // rows.element.itemsize
    if rows.backward:
        return 4 if rows.formula in NORMS else (16 if rows.places.grad >= 0 else 32) // width
    keeps_no_floats = rows.formula in (Formula.LOG_SOFTMAX, Formula.LOGSUMEXP, Formula.CROSS_ENTROPY)
    return 8 if keeps_no_floats else 32 // width


def _stack_bytes(rows: Rows, per_block: int, steps: int) -> int:
    levels = max(steps.bit_length() - 1, per_block > 1)
    return levels * per_block * rows.parameter_grads * rows.length * 4


def _steps(rows: Rows, gpu: DeviceInfo, threads: int, per_block: int) -> int:
    """More rows to a block leave fewer subtrees to write and read, but take more shared memory."""
    room = min(threads * per_block * tuning.STACK_BYTES_PER_THREAD, most_shared_bytes(gpu))
    group = tuning.GROUP_BYTES_PER_TERM * rows.parameter_grads // rows.element.itemsize
    group, steps = min(group, rows.count // (2 * gpu.multiprocessors)), 1
    while 2 * steps * per_block <= group and _stack_bytes(rows, per_block, 2 * steps) <= room:
        steps *= 2
    return steps


def _threads(rows: Rows, vectors: int, stripes: int) -> int:
    # Neighbouring lanes of a short row still cover whole sectors, and more where they write.
    reading, writing = min(rows.length // 32, 4), min(vectors // 2, 2 * rows.element.itemsize)
    threads = max(ceil_div(vectors, stripes), reading if rows.one_result_each else writing)
    return next_power_of_two(threads) if threads <= WARP else round_up(threads, WARP)


def _rows_per_block(rows: Rows, gpu: DeviceInfo, threads: int) -> int:
    block = tuning.SMALL_BLOCK
    if rows.parameter_grads:
        block = min(max(tuning.GROUP_BLOCK, threads * tuning.GROUP_BLOCK_ROWS), MOST_THREADS)
    per_block = previous_power_of_two(block // threads)
    if threads >= WARP:  # Few rows get a multiprocessor each.
        per_block = min(per_block, previous_power_of_two(rows.count // gpu.multiprocessors))
    while _stack_bytes(rows, per_block, 1) > most_shared_bytes(gpu):
        per_block //= 2
    return per_block


def plan_row(rows: Rows, gpu: DeviceInfo) -> Launch | None:
    """None if the row is too long."""
    row_bytes, stripes = rows.length * rows.element.itemsize, _most_stripes(rows)
    vectors = row_bytes // VECTOR_BYTES
    if vectors > stripes * MOST_THREADS or rows.length > 2 * CHUNK:
        return None
    spare = min(MOST_THREADS, gpu.multiprocessors * tuning.FEW_ROW_THREADS // rows.count)
    while stripes > 1 and ceil_div(vectors, stripes // 2) <= spare:
        stripes //= 2
    threads = _threads(rows, vectors, stripes)
    per_block = _rows_per_block(rows, gpu, threads)
    steps = _steps(rows, gpu, threads, per_block)
    if steps > 1:  # To the first row of the block that will take this one's place.
        ahead = gpu.multiprocessors * (MOST_THREADS // (threads * per_block)) * per_block * steps + 1
    else:
        ahead = ceil_div(tuning.PREFETCH_BYTES, row_bytes * rows.operands) if threads >= WARP else 0
    blocks, group = ceil_div(rows.count, per_block * steps), per_block * steps
    config = launch_config(gpu, blocks, (threads, per_block), _stack_bytes(rows, per_block, steps))
    terms = small_divisor(max(1, rows.parameter_grads * rows.length // 4))
    return Launch("row", RowParams(config, rows, stripes, steps, ahead, terms), group)
