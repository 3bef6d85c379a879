"""Plans csrc/cuda/rows/columns.cu, which holds short columns in registers.

The tensor is (outer, length, inner), and the operator runs down each column of `length` elements. `blockDim`
is (columns, threads per column), and each thread holds a run of consecutive elements of its column.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo, Divisor, divisor
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two, round_up

from ..problem import Rows
from .launch import MAX_THREADS, SECTOR_BYTES, RowLaunch

_FLOATS_PER_THREAD = 32  # This counts the input and any gradient together. It must agree with the kernel.


@mirrors("cuda/rows/params.h")
class ColumnsParams(NamedTuple):
    config: LaunchConfig
    rows: Rows
    inner: Divisor


def plan_columns(rows: Rows, gpu: DeviceInfo) -> RowLaunch | None:
    """Returns the launch, or None if a block would have too few columns to use whole 32-byte sectors."""
    threads_down = ceil_div(rows.length, _FLOATS_PER_THREAD // rows.operands)
    max_columns = MAX_THREADS // next_power_of_two(threads_down)
    # A column that one thread holds is so short that the L1 cache keeps the rest of its sectors.
    if threads_down > 1 and min(max_columns, rows.inner) * rows.element.itemsize < SECTOR_BYTES:
        return None
    # A block gets half the most columns that it could have, unless that would bring them below a warp's 32.
    columns = max(max_columns // 2, min(max_columns, WARP))
    block = columns, round_up(threads_down, ceil_div(WARP, columns))
    config = launch_config(gpu, ceil_div(rows.count, columns), block)
    return RowLaunch("columns", ColumnsParams(config, rows, divisor(rows.inner)))
