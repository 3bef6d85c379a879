"""What the planners of the three GPU backends share: facts about the device, and what it can do."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch

from .._core.recipe import Recipe

WARP = 32
MAX_THREADS = 256
"""The launch bound of most kernels."""

TENSOR_CORE_DEPTH = 16
"""How many products of 16-bit floats the tensor cores add at a time."""

MAX_SHARED_BYTES = 48 * 1024
"""The shared memory that a block may have without opting in to more."""


class DeviceInfo(NamedTuple):
    """All that a planner knows of a GPU. Tests plan for other GPUs by making one up."""

    multiprocessors: int
    architecture: int  # 90 for sm_90.
    cache_bytes: int  # The size of the L2 cache.
    cluster_blocks: int = 1  # The most blocks in a cluster. A MIG slice may hold fewer than the whole GPU.
    shared_bytes: int = 99 * 1024  # What a block may have if it opts in. From sm_80 on, it is at least this.


@cache
def device_info(device: torch.device) -> DeviceInfo:
    """Returns what torch reports of a GPU. Only the `cuda` backend finds out its `cluster_blocks`."""
    properties = torch.cuda.get_device_properties(device)
    architecture = 10 * properties.major + properties.minor
    info = DeviceInfo(properties.multi_processor_count, architecture, properties.L2_cache_size)
    return info._replace(shared_bytes=properties.shared_memory_per_block_optin)  # type: ignore[attr-defined]


def why_no_gpu() -> str | None:
    """Returns why this process can use no NVIDIA GPU, or None if it can."""
    if torch.version.hip is not None:
        return "runs only on NVIDIA GPUs, and this torch is for ROCm"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA"
    # Unlike is_available(), this leaves the process free to fork.
    return None if torch.cuda.device_count() else "no CUDA device is visible"


def why_too_old(device: torch.device) -> str | None:
    """Returns why Triton and CuTe cannot compile for this device, or None if they can.

    Those backends report this reason first, since installing a missing package would not help.
    """
    if reason := why_no_gpu():
        return reason
    architecture = device_info(device).architecture
    return f"needs sm_80 or later, and this GPU is sm_{architecture}" if architecture < 80 else None


@contextmanager
def despite_captures_on_other_threads() -> Iterator[None]:
    """Lets this thread wait for the GPU, which would otherwise break another thread's capture of a graph."""
    exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(2)  # CU_STREAM_CAPTURE_MODE_RELAXED
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def has_pdl(architecture: int) -> bool:
    """Returns whether a kernel may start before the previous one ends: programmatic dependent launch."""
    return architecture >= 90


def uses_tma(architecture: int) -> bool:
    """Returns whether kernels may use TMA, the engine that copies tiles between global and shared memory.

    GPUs after sm_90 have TMA too, but on those many drivers build a wrong TMA descriptor for a small tensor.
    """
    return architecture == 90


def has_exact_float64_tensor_cores(architecture: int) -> bool:
    """Returns whether its tensor cores are known to add float64 products in a chain of fused multiply-adds.

    The chain must run in ascending order. NVIDIA does not document that, so the tests check it against an
    oracle on sm_90.
    """
    return architecture == 90


class Divisor(NamedTuple):
    """Lets a kernel compute `n // value` as `((n * magic >> 64) + n) >> shift`, for 0 <= n < 2^63."""

    value: int
    magic: int
    shift: int


def divisor(value: int) -> Divisor:
    """Prepares a division by a positive number, for which a GPU has no instruction."""
    shift = (value - 1).bit_length()
    return Divisor(value, (((1 << shift) - value) << 64) // value + 1, shift)


def accumulator_bytes(recipe: Recipe) -> int:
    """Returns the size of a reduction's running total.

    For argmax and argmin, it holds the value padded to 8 bytes, and then a 64-bit index.
    """
    return 16 if recipe.indexed else recipe.accumulator.itemsize
