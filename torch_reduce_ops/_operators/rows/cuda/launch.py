"""What the planners of the row kernels return, and the limits that they share."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch_reduce_ops._backends.gpu import DeviceInfo

SECTOR_BYTES = 32

# As the kernels are compiled.
MOST_THREADS = 512
_MOST_CLUSTER_BLOCKS = 16
_STATIC_SHARED_BYTES = 5 << 10


class Launch(NamedTuple):
    launcher: str
    params: Any
    group: int = 1  # The rows whose terms it sums for a norm's parameters.
    streamed: bool = False

    @property
    def name(self) -> str:
        clustered = self.params.config.cluster_blocks > 1
        notes = [self.launcher.replace("_", " "), "in a cluster" * clustered, "streamed" * self.streamed]
        return f"fused ({', '.join(filter(None, notes))})"


def most_blocks(gpu: DeviceInfo) -> int:
    return min(gpu.cluster_blocks, _MOST_CLUSTER_BLOCKS)


def most_shared_bytes(gpu: DeviceInfo) -> int:
    return gpu.shared_bytes - _STATIC_SHARED_BYTES
