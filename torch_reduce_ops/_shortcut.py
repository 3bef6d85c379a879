"""Hands plans to csrc/shortcut/, which repeats their calls without entering Python.

That library alone uses torch's C++ ABI, so it is named for the torch that it was built with. Under
any other, each call takes the way through Python, and a few microseconds more.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import re
import struct
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch

from ._problem import Native
from ._shapes import Operand, Signature

# Those of c10::ScalarType, which saved models hold, so they never change.
_DTYPE_CODES = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
    torch.uint16: 27,
    torch.uint32: 28,
    torch.uint64: 29,
}


@cache
def load() -> ModuleType | str:
    """The library, or why there is none."""
    version = re.sub(r"\W", "_", torch.__version__)
    try:
        return importlib.import_module(f"{__package__}._backends._shortcut_{version}")
    except ModuleNotFoundError:
        return f"was not built for torch {torch.__version__}; reinstall with --no-build-isolation"
    except ImportError as error:
        return f"failed to load ({error}); reinstall with --no-build-isolation"


@cache
def _current_stream_function() -> int:
    if torch.version.cuda is None:
        return 0
    function = ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD).aoti_torch_get_current_cuda_stream
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def register(op: str, differentiable: bool) -> None:
    if not isinstance(library := load(), str):
        library.register_kernels(op, differentiable, _current_stream_function())


def _integers(*numbers: int) -> bytes:
    return struct.pack(f"={len(numbers)}q", *numbers)


def _tensor_key(signature: Signature) -> bytes:
    shape, strides, dtype, device, misalignment = signature
    index = device.index if device.type == "cuda" else -1
    return _integers(_DTYPE_CODES[dtype], index, misalignment, len(shape), *shape, *strides)


def _option_key(option: Any) -> bytes:
    if option is None:
        return _integers(-1)
    if isinstance(option, float):
        return struct.pack("=d", option)
    if isinstance(option, tuple):
        return _integers(len(option), *option)
    return _integers(1, _DTYPE_CODES[option] if isinstance(option, torch.dtype) else option)


def remember(
    op: str,
    inputs: Sequence[Signature],
    options: Sequence[Any],
    preference: str,
    native: Native | None,
    result: Operand,
) -> object:
    """The call is repeated for as long as the returned object lives. `options` follow the schema."""
    library = load()
    if native is None or isinstance(library, str):
        return None
    arguments = *map(_tensor_key, inputs), *map(_option_key, options)
    key = b"".join([op.encode(), b"\0", *arguments, os.fsencode(preference)])
    input_bytes = tuple(Operand(*each[:4]).span_bytes for each in inputs)
    shape, strides, dtype, _ = result
    return library.remember(key, *native, input_bytes, tuple(shape), tuple(strides), _DTYPE_CODES[dtype])
