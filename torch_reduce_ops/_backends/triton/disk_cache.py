"""Gets a kernel even if Triton's cache is damaged or cannot be written, where Triton itself would raise."""

from __future__ import annotations

import struct
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from triton import knobs

_lock = threading.Lock()  # Triton's settings are global.


def _checked(kernel: Any) -> Any:
    """Returns the kernel, unless its binary is shorter than its ELF header says.

    The driver is not told a binary's size, and would read past the end of a truncated one.
    """
    binary = kernel.asm["cubin"]
    # An ELF64 header gives the offset, entry size and entry count of two tables: the segments and the
    # sections.
    segments, sections = struct.unpack_from("<QQ", binary, 32)
    segment_size, segment_count, section_size, section_count = struct.unpack_from("<HHHH", binary, 54)
    if len(binary) < max(segments + segment_size * segment_count, sections + section_size * section_count):
        raise ValueError("the cached kernel is truncated")
    return kernel


def despite_the_cache(build: Callable[[], Any], load: Callable[[Any], Any]) -> Any:
    """Returns `load(build())`, where `build` compiles a kernel through Triton's cache.

    It tries the cache as it is, then compiles anew over the cached files, and lastly uses a temporary folder.
    """
    with suppress(Exception):
        return load(_checked(build()))
    with _lock:
        with suppress(Exception), knobs.compilation.scope():
            knobs.compilation.always_compile = True
            return load(_checked(build()))
        with tempfile.TemporaryDirectory() as folder, knobs.cache.scope():
            knobs.cache.dir = folder
            return load(build())
