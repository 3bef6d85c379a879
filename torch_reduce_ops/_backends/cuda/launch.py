"""The twins of csrc/cuda/launch.h."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from ..gpu import DeviceInfo, has_pdl


class Pdl(IntEnum):
    OFF = 0
    WAIT = 1
    NO_WAIT = 2


class LaunchConfig(NamedTuple):
    blocks: int
    block_x: int
    block_y: int
    block_z: int
    shared_bytes: int
    pdl: Pdl
    cluster_blocks: int


def launch_config(
    gpu: DeviceInfo,
    blocks: int,
    block: tuple[int, ...],
    shared_bytes: int = 0,
    pdl: Pdl = Pdl.WAIT,
    cluster_blocks: int = 1,
) -> LaunchConfig:
    x, y, z = (*block, 1, 1)[:3]
    return LaunchConfig(
        blocks, x, y, z, shared_bytes, pdl if has_pdl(gpu.architecture) else Pdl.OFF, cluster_blocks
    )


class SmallDivisor(NamedTuple):
    """`n // value == 2 * n * magic >> 32` while `n * value` is below 2^31."""

    value: int
    magic: int


def small_divisor(value: int) -> SmallDivisor:
    return SmallDivisor(value, ceil_div(1 << 31, value))


def staging_pitch(range_bytes: int, stride_bytes: int) -> int:
    """In shared memory. It keeps the ranges' vectors apart, and each byte's place within a vector."""
    reach = range_bytes + VECTOR_BYTES - 1
    return reach + (stride_bytes - reach) % VECTOR_BYTES
