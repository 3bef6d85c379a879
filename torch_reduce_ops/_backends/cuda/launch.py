"""The structs that the parameters of every CUDA kernel are built from. They mirror csrc/cuda/launch.h."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from ..gpu import DeviceInfo, has_pdl


class Pdl(IntEnum):
    """How a launch uses programmatic dependent launch, which lets it start before the previous one ends."""

    OFF = 0
    WAIT = 1  # It waits for the previous kernel before it touches memory.
    # It runs beside the previous kernel, which is safe only if it needs nothing that kernel writes.
    NO_WAIT = 2


def pdl_for(gpu: DeviceInfo) -> Pdl:
    """Returns the setting for an ordinary launch on this GPU."""
    return Pdl.WAIT if has_pdl(gpu.architecture) else Pdl.OFF


class LaunchConfig(NamedTuple):
    """A one-dimensional grid of `blocks`, each with `shared_bytes` of dynamic shared memory."""

    blocks: int
    block_x: int
    block_y: int
    block_z: int
    shared_bytes: int
    pdl: Pdl
    cluster_blocks: int


def launch_config(
    gpu: DeviceInfo, blocks: int, block: tuple[int, ...], shared_bytes: int = 0, cluster_blocks: int = 1
) -> LaunchConfig:
    """Returns an ordinary launch's configuration. `block` has the threads along one, two or three axes."""
    x, y, z = (*block, 1, 1)[:3]
    return LaunchConfig(blocks, x, y, z, shared_bytes, pdl_for(gpu), cluster_blocks)


class SmallDivisor(NamedTuple):
    """Lets a kernel compute `n // value` as `2 * n * magic >> 32`.

    The quotient is exact if `value` is positive, `n` is not negative, and `n * value` is below 2^31.
    """

    value: int
    magic: int


def small_divisor(value: int) -> SmallDivisor:
    return SmallDivisor(value, ceil_div(1 << 31, value))


def staging_pitch(range_bytes: int, stride_bytes: int) -> int:
    """Returns the distance in shared memory between copies of byte ranges that lie `stride_bytes` apart.

    Ranges are copied ("staged") in aligned 16-byte vectors. So no two ranges may share a vector, and each
    byte must keep its address modulo 16. For example, ranges of 20 bytes that lie 100 apart get a pitch of
    36: that is the least number from 20 + 15 on that equals 100 modulo 16.
    """
    widest_bytes = range_bytes + VECTOR_BYTES - 1
    return widest_bytes + (stride_bytes - widest_bytes) % VECTOR_BYTES
