"""Gets a kernel even if Triton's cache is damaged or cannot be written, where Triton itself would raise."""

from __future__ import annotations

import struct
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from triton import knobs

# Triton's settings are global.
_lock = threading.Lock()


def _whole(kernel: Any) -> Any:
    """The driver is not told a binary's size, and would read past the end of a truncated one."""
    binary = kernel.asm["cubin"]
    slices, sections, _, _, slice_size, slice_count, section_size, section_count = struct.unpack_from(
        "<QQIHHHHH", binary, 32
    )
    if len(binary) < max(slices + slice_size * slice_count, sections + section_size * section_count):
        raise ValueError("the cached kernel is truncated")
    return kernel


def despite_the_cache(build: Callable[[], Any], load: Callable[[Any], Any]) -> Any:
    """`load(build())`: as cached, else compiled over the cached files, else in a temporary folder."""
    with suppress(Exception):
        return load(_whole(build()))
    with _lock:
        with suppress(Exception), knobs.compilation.scope():
            knobs.compilation.always_compile = True
            return load(_whole(build()))
        with tempfile.TemporaryDirectory() as folder, knobs.cache.scope():
            knobs.cache.dir = folder
            return load(build())
