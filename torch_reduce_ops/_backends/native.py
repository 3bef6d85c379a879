"""Loads the compiled libraries, and packs the structs of csrc/common/arguments.h for them."""

from __future__ import annotations

import importlib
import json
import struct
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .._dtypes import FLOATS, INTEGERS

_SCALAR_CODES = {dtype: code for code, dtype in enumerate(INTEGERS + FLOATS)}


@cache
def load_library(backend: str) -> ModuleType | str:
    """The library, or why there is none."""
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


def _fields(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, tuple):
            yield from _fields(value)
        else:
            yield _SCALAR_CODES[value] if isinstance(value, torch.dtype) else value % 2**64


def pack(*values: Any) -> bytes:
    """Integers, dtypes and nested tuples of them, as a struct of 8-byte fields. Integers wrap."""
    fields = list(_fields(values))
    return struct.pack(f"={len(fields)}Q", *fields)
