"""Plans csrc/cuda/rows/row.cuh, which holds aligned rows in registers.

`blockDim` is (threads per row, rows at once). Each thread holds up to `stripes` 16-byte vectors of its row.

In a norm's backward pass, each thread takes `steps` rows in turn. The block sums the parameters' gradients
over all its rows, which are called a group, as a binary tree. That tree's unfinished sums wait in a stack in
shared memory.
"""

from __future__ import annotations

from typing import NamedTuple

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
from . import tuning
from .launch import MAX_THREADS, RowLaunch, max_shared_bytes


@mirrors("cuda/rows/params.h")
class RowParams(NamedTuple):
    config: LaunchConfig
    rows: Rows
    stripes: int
    steps: int
    prefetch_rows: int
    parameter_grad_vectors: SmallDivisor


def _max_stripes(rows: Rows) -> int:
    """Returns the most vectors that a thread holds. It must agree with `kStripes` in the kernel."""
    per_vector = VECTOR_BYTES // rows.element.itemsize
    if rows.backward:
        return 4 if rows.formula in NORMS else 32 // rows.operands // per_vector
    caches_no_floats = rows.formula in (Formula.LOG_SOFTMAX, Formula.LOGSUMEXP, Formula.CROSS_ENTROPY)
    return 8 if caches_no_floats else 32 // per_vector


def _stack_bytes(rows: Rows, rows_at_once: int, steps: int) -> int:
    """Returns the shared memory in which a block sums the float32 gradients of a norm's parameters."""
    levels = max(steps.bit_length() - 1, 1 if rows_at_once > 1 else 0)
    return levels * rows_at_once * rows.parameter_grads * rows.length * 4


def _threads_per_row(rows: Rows, vectors: int, stripes: int) -> int:
    # Even a short row gets enough threads for neighbouring lanes to cover whole 32-byte sectors. It gets more
    # if the kernel also writes rows.
    fewest = min(vectors // 2, 2 * rows.element.itemsize) if rows.writes_rows else min(rows.length // 32, 4)
    threads = max(ceil_div(vectors, stripes), fewest)
    return next_power_of_two(threads) if threads <= WARP else round_up(threads, WARP)


def _rows_at_once(rows: Rows, gpu: DeviceInfo, threads_per_row: int) -> int:
    """Returns `blockDim.y`, which is a power of two."""
    threads = tuning.SMALL_BLOCK_THREADS
    if rows.parameter_grads:
        threads = min(max(tuning.GROUP_BLOCK_THREADS, threads_per_row * tuning.GROUP_BLOCK_ROWS), MAX_THREADS)
    rows_at_once = previous_power_of_two(threads // threads_per_row)
    if threads_per_row >= WARP:  # If rows are few, smaller blocks spread them over the multiprocessors.
        rows_at_once = min(rows_at_once, previous_power_of_two(rows.count // gpu.multiprocessors))
    while _stack_bytes(rows, rows_at_once, 1) > max_shared_bytes(gpu):
        rows_at_once //= 2
    return rows_at_once


def _steps(rows: Rows, gpu: DeviceInfo, threads: int, rows_at_once: int) -> int:
    """Returns how many rows each thread takes in turn: a power of two, and 1 without parameter gradients.

    More steps leave fewer partial sums to write and to read again, but take more shared memory.
    """
    max_bytes = min(threads * tuning.STACK_BYTES_PER_THREAD, max_shared_bytes(gpu))
    max_group = tuning.GROUP_BYTES_PER_PARTIAL * rows.parameter_grads // rows.element.itemsize
    max_group = min(max_group, rows.count // (2 * gpu.multiprocessors))
    steps = 1
    while 2 * steps * rows_at_once <= max_group and _stack_bytes(rows, rows_at_once, 2 * steps) <= max_bytes:
        steps *= 2
    return steps


def plan_row(rows: Rows, gpu: DeviceInfo) -> RowLaunch | None:
    """Returns the launch, or None if a row is too long for a block's registers. Rows must be aligned."""
    row_bytes, stripes = rows.length * rows.element.itemsize, _max_stripes(rows)
    vectors = row_bytes // VECTOR_BYTES
    if vectors > stripes * MAX_THREADS or rows.length > 2 * CHUNK:
        return None
    threads_to_spare = min(MAX_THREADS, gpu.multiprocessors * tuning.FEW_ROWS_THREADS // rows.count)
    while stripes > 1 and ceil_div(vectors, stripes // 2) <= threads_to_spare:
        stripes //= 2
    threads_per_row = _threads_per_row(rows, vectors, stripes)
    rows_at_once = _rows_at_once(rows, gpu, threads_per_row)
    threads = threads_per_row * rows_at_once
    steps = _steps(rows, gpu, threads, rows_at_once)
    group = rows_at_once * steps

    prefetch_rows = 0
    if steps > 1:  # The last step prefetches the first row of the block that will replace this one.
        prefetch_rows = gpu.multiprocessors * (MAX_THREADS // threads) * group + 1
    elif threads_per_row >= WARP:
        prefetch_rows = ceil_div(tuning.PREFETCH_BYTES, row_bytes * rows.operands)
    block, shared_bytes = (threads_per_row, rows_at_once), _stack_bytes(rows, rows_at_once, steps)
    config = launch_config(gpu, ceil_div(rows.count, group), block, shared_bytes)
    grad_vectors = small_divisor(max(1, rows.parameter_grads * rows.length // 4))
    return RowLaunch("row", RowParams(config, rows, stripes, steps, prefetch_rows, grad_vectors), group)
