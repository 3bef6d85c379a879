"""What the planners of the CUDA row kernels return, and the limits that all those kernels share."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch_reduce_ops._backends.gpu import DeviceInfo

SECTOR_BYTES = 32  # The least that a GPU reads from memory at a time.

# These must agree with csrc/cuda/rows/.
MAX_THREADS = 512
_MAX_CLUSTER_BLOCKS = 16
_STATIC_SHARED_BYTES = 5 << 10


class RowLaunch(NamedTuple):
    """One planned launch of a row kernel."""

    launcher: str  # The name under which the library has registered the kernel.
    params: Any  # That kernel's struct of csrc/cuda/rows/params.h.
    group: int = 1  # How many rows make each partial sum of a norm's parameter gradients.
    streamed: bool = False  # Whether rows are too long to hold, and are read again for each pass.

    @property
    def name(self) -> str:
        """The kernel's description, as `redux.explain` shows it."""
        notes = self.launcher.replace("_", " ")
        if self.params.config.cluster_blocks > 1:
            notes += ", in a cluster"
        return f"fused ({notes}, streamed)" if self.streamed else f"fused ({notes})"


def max_cluster_blocks(gpu: DeviceInfo) -> int:
    return min(gpu.cluster_blocks, _MAX_CLUSTER_BLOCKS)


def max_shared_bytes(gpu: DeviceInfo) -> int:
    """Returns the most dynamic shared memory that a launch may ask for."""
    return gpu.shared_bytes - _STATIC_SHARED_BYTES
