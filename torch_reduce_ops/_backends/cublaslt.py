"""The `cublaslt` backend: matrix products by the cuBLASLt library that torch loads.

cuBLASLt has many kernels for each product, and calls each an *algorithm*. This module lists and launches
them, through csrc/cublaslt/. `_operators/products/cublaslt/` uses only those that have our own kernel's bits.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch

from . import triton
from .gpu import why_no_gpu
from .native import NativeLaunch, library, load_library, mirrors, pack

# These are values of cudaDataType and of cublasComputeType_t.
DATA_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}
COMPUTE_FLOAT32, COMPUTE_FLOAT64, COMPUTE_TF32 = 68, 70, 77

_ALGORITHM_WORDS, _MOST_SUGGESTIONS = 8, 8
# The bytes of each of cublasLtMatmulAlgoConfigAttributes_t, in the order of that enum and of Settings.
_SETTING_BYTES = 4, 4, 4, 4, 4, 4, 4, 2, 2


class Matrices(NamedTuple):
    """A batch of column-major matrices, which is how cuBLASLt sees memory."""

    rows: int
    columns: int
    column_stride: int
    batch_stride: int


@mirrors("cublaslt/params.h")
class MatmulParams(NamedTuple):
    library: int
    handle: int
    data_type: int
    compute_type: int
    batch: int
    a: Matrices
    b: Matrices
    d: Matrices
    transposes_a: bool
    transposes_b: bool
    has_bias_epilogue: bool
    has_bias_as_c: bool
    workspace_bytes: int
    algorithm: tuple[int, ...]


class Settings(NamedTuple):
    """The numbers that tell one algorithm from another."""

    family: int
    tile: int
    splits: int  # Into how many parts it cuts the shared dim, or -1 if that varies from tile to tile.
    reduction: int
    swizzle: int
    option: int
    stages: int
    instruction: int
    cluster: int


class Algorithm(NamedTuple):
    words: tuple[int, ...]  # A cublasLtMatmulAlgo_t.
    workspace_bytes: int
    settings: Settings


ANY_ALGORITHM = Algorithm((0,) * _ALGORITHM_WORDS, 32 << 20, Settings._make([0] * len(_SETTING_BYTES)))
"""A placeholder for asking for suggestions. It allows them as much workspace as torch gives cuBLAS."""


@cache
def _library() -> ctypes.CDLL:
    major = str(torch.version.cuda).split(".")[0]
    return ctypes.CDLL(f"libcublasLt.so.{major}", os.RTLD_NOLOAD)


def why_unavailable() -> str | None:
    loaded = why_no_gpu() or load_library("cublaslt")
    if isinstance(loaded, str):
        return loaded
    try:
        _library()
    except OSError:
        return "this torch does not load cuBLASLt as a shared library"
    reason = triton.why_unavailable()
    return reason and f"needs the triton backend to check its bits, and {reason}"


def why_not(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "takes only CUDA tensors"
    return why_unavailable() or triton.why_not(device)


@cache
def library_and_handle(device: torch.device) -> tuple[int, int]:
    """Returns the first two fields of a MatmulParams. All threads may share the handle."""
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        if status := _library().cublasLtCreate(ctypes.byref(handle)):
            raise RuntimeError(f"cuBLASLt failed to start, with status {status}")
    return _library()._handle, handle.value or 0


def _settings_of(words: Sequence[int]) -> Settings:
    algorithm, values = (ctypes.c_int64 * _ALGORITHM_WORDS)(*words), []
    for attribute, size in enumerate(_SETTING_BYTES):
        value, written = ctypes.c_int32(), ctypes.c_size_t()
        _library().cublasLtMatmulAlgoConfigGetAttribute(
            algorithm, attribute, ctypes.byref(value), ctypes.c_size_t(size), ctypes.byref(written)
        )
        values.append(value.value)
    return Settings(*values)


def suggestions(params: MatmulParams, device: torch.device) -> Iterator[Algorithm]:
    """Yields the algorithms that cuBLASLt suggests for a product, the one that it thinks fastest first."""
    stride = _ALGORITHM_WORDS + 1
    answer = (ctypes.c_int64 * (1 + _MOST_SUGGESTIONS * stride))()
    with torch.cuda.device(device):
        NativeLaunch(library("cublaslt"), "suggest", pack(params)).write_to(answer)
    for start in range(1, 1 + answer[0] * stride, stride):
        *words, workspace_bytes = answer[start : start + stride]
        yield Algorithm(tuple(words), workspace_bytes, _settings_of(words))


def cublaslt_launch(params: MatmulParams, device: torch.device) -> NativeLaunch:
    """Returns a step's action, which takes a, b, the bias, d and the workspace."""
    return NativeLaunch(library("cublaslt"), "multiply", pack(params), device.index)
