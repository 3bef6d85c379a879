"""What the backends `cpu`, `cuda` and `cublaslt` share: loading a library, and calling its launchers.

A launcher is a C++ function that takes a struct of parameters and the addresses of some tensors
(csrc/common/launcher.h). Python packs the struct into bytes, in which every field takes 8 bytes.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import struct
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

from .._core.dtypes import FLOATS, INTEGERS
from .._core.torch_private.eager import current_cuda_stream
from . import ViewLaunchers

Struct = TypeVar("Struct", bound=type)

MIRRORS: dict[type, str] = {}
"""Each NamedTuple that mirrors a C++ struct, with the header of that struct."""

SCALAR_CODES = {dtype: code for code, dtype in enumerate(INTEGERS + FLOATS)}


@cache
def load_library(backend: str) -> ModuleType | str:
    """Returns the backend's library, or the reason why there is none."""
    name = f"{__package__}._{backend}_kernels"
    record = Path(__file__).with_name("left_out.json")
    if record.exists() and (reason := json.loads(record.read_text()).get(backend)):
        return f"was not built: {reason}"
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return f"was not built: {record.parents[1]} is a source tree; install it with pip"
    except ImportError as error:
        fix = "pip install --no-build-isolation --force-reinstall --no-deps ."
        reason = f"failed to load ({error}); rebuild it with `{fix}`"
        warnings.warn(f"torch_reduce_ops: the {backend} backend {reason}", RuntimeWarning, stacklevel=2)
        return reason


def library(backend: str) -> ModuleType:
    loaded = load_library(backend)
    if isinstance(loaded, str):
        raise RuntimeError(f"the {backend} backend {loaded}")
    return loaded


def mirrors(header: str) -> Callable[[Struct], Struct]:
    """Marks a NamedTuple as the mirror of the C++ struct of the same name. A test compares their fields."""

    def mark(fields: Struct) -> Struct:
        MIRRORS[fields] = header
        return fields

    return mark


def _flatten(values: Iterable[Any], fields: list[int]) -> list[int]:
    for value in values:
        if isinstance(value, int):
            fields.append(value % 2**64)
        elif isinstance(value, tuple):
            _flatten(value, fields)
        elif isinstance(value, float):
            fields.append(int.from_bytes(struct.pack("=d", value), sys.byteorder))
        else:
            fields.append(SCALAR_CODES[value])
    return fields


def pack(*values: Any) -> bytes:
    """Packs numbers, dtypes and nested tuples of them into a struct. Integers wrap around at 2^64."""
    fields = _flatten(values, [])
    return struct.pack(f"={len(fields)}Q", *fields)


@cache
def _launchers(loaded: ModuleType) -> dict[str, int]:
    return dict(loaded.launchers())


def view_launchers(backend: str, params: tuple[Any, ...]) -> ViewLaunchers:
    """Returns the launchers that reduce a strided view and size its scratch memory. Both take `params`."""
    addresses = _launchers(library(backend))
    return ViewLaunchers(addresses["measure_view"], addresses["reduce_view"], pack(params))


@dataclass(frozen=True)
class NativeLaunch:
    """A callable step of a program, which launches a kernel of `cpu`, `cuda` or `cublaslt`.

    It implements KernelLaunch (`_core/program.py`).
    """

    library: ModuleType
    launcher: str  # The name under which the library has registered it.
    params: bytes
    cuda_device: int | None = None

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        stream = 0 if self.cuda_device is None else current_cuda_stream(self.cuda_device)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        self.library.launch(self.params, _launchers(self.library)[self.launcher], stream, *addresses)

    def packed(self) -> tuple[int, bytes]:
        """Returns the launcher's address and its parameters, with which C++ can repeat the launch."""
        return _launchers(self.library)[self.launcher], self.params

    def write_to(self, answer: ctypes.Array[ctypes.c_int64]) -> None:
        """Calls a query launcher, which runs no kernel, and writes some numbers to its only buffer."""
        self.library.launch(self.params, _launchers(self.library)[self.launcher], 0, ctypes.addressof(answer))

    def measure(self) -> list[int]:
        """Returns the one or two numbers that a query launcher such as "measure_view" writes."""
        answer = (ctypes.c_int64 * 2)()
        self.write_to(answer)
        return list(answer)
