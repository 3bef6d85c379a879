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

from .._backends import Native
from .._core.operand import Operand
from .description import describe
from .rules import AnyShape, Call, Operator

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
        return importlib.import_module(f".._backends._shortcut_{version}", __package__)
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


def register(op: Operator) -> None:
    if not isinstance(library := load(), str):
        library.register_kernels(op.name, op.differentiable, _current_stream_function())


def _integers(*numbers: int) -> bytes:
    return struct.pack(f"={len(numbers)}q", *numbers)


def _key(argument: Any, any_shape: bool) -> bytes:
    """As `append_argument` in csrc/shortcut/launches.cpp writes it."""
    if isinstance(argument, Operand):
        shape, strides, dtype, device, misalignment = argument
        index = device.index if device.type == "cuda" else -1
        layout = () if any_shape else (misalignment, *shape, *strides)
        return _integers(_DTYPE_CODES[dtype], index, len(shape), *layout)
    if argument is None:
        return _integers(-1)
    if isinstance(argument, float):
        return struct.pack("=d", argument)
    if isinstance(argument, str):
        return _integers(len(argument.encode())) + argument.encode()
    if isinstance(argument, tuple):
        return _integers(len(argument), *argument)
    return _integers(1, _DTYPE_CODES[argument] if isinstance(argument, torch.dtype) else argument)


def _gradient_takes(op: Operator, call: Call, place: int) -> int:
    names = op.saved_for(call, [each == place for each in op.input_places]) if op.differentiable else ()
    return sum(1 << call._fields.index(name) for name in names)


def remember(
    op: Operator,
    call: Call,
    results: Sequence[Operand],
    preference: str,
    native: Native,
    any_shape: AnyShape | None,
) -> object:
    """The call is repeated for as long as the returned object lives."""
    library = load()
    if isinstance(library, str):
        return None

    def key(any_shape: bool) -> bytes:
        arguments = (_key(each, any_shape) for each in call)
        return b"".join([op.name.encode(), bytes([any_shape]), *arguments, os.fsencode(preference)])

    inputs = tuple(
        (at, call[at].span_bytes, _gradient_takes(op, call, at)) if call[at] else (at, 0, 0)
        for at in op.input_places
    )
    layouts = tuple((tuple(each.shape), tuple(each.strides), _DTYPE_CODES[each.dtype]) for each in results)
    described = describe(op, call, results) if op.differentiable else ("", ())
    derivatives = f"{op.title}Backward", *described, op.saves_results, op.spreads(call, results)
    exact = library.remember(key(False), *native, inputs, layouts, derivatives)
    if any_shape is None:
        return exact
    (measure, *launch), keepdim = any_shape
    blank = ((), (), _DTYPE_CODES[results[0].dtype])
    return exact, library.remember(
        key(True), (tuple(launch),), 0, inputs, (blank,), derivatives, (measure, keepdim)
    )
