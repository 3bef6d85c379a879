"""Plans csrc/cuda/rows/columns.cu, which holds short columns in registers."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo, Divisor, divisor
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two, round_up

from ..problem import Rows
from .launch import MOST_THREADS, SECTOR_BYTES, Launch


@mirrors("cuda/rows/params.h")
class ColumnsParams(NamedTuple):
    config: LaunchConfig
    rows: Rows
    inner: Divisor


def plan_columns(rows: Rows, gpu: DeviceInfo) -> Launch | None:
    """None if a warp's loads would use only parts of sectors."""
    down = ceil_div(rows.length, 16 if rows.places.grad >= 0 else 32)  # As the kernel is compiled.
    widest = MOST_THREADS // next_power_of_two(down)
    # A column that one thread holds is so short that the L1 cache keeps the rest of its sectors.
    if down > 1 and min(widest, rows.inner) * rows.element.itemsize < SECTOR_BYTES:
        return None
    across = max(widest // 2, min(widest, WARP))  # Smaller blocks, while a warp's loads stay side by side.
    block = across, round_up(down, ceil_div(WARP, across))
    config = launch_config(gpu, ceil_div(rows.count, across), block)
    return Launch("columns", ColumnsParams(config, rows, divisor(rows.inner)))
