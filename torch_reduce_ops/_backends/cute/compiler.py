"""Gets the compiled kernel of a launch: from this process, from the disk cache, or by compiling it.

The DSL is slow to import and may be missing, so it is imported only on first use.
"""

from __future__ import annotations

import hashlib
import importlib
import platform
import re
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from .. import disk_cache
from ..waiting import announcing_a_long_wait
from .launch import Launch

_OLDEST_DSL = (4, 7)
_OLDEST_DRIVER_CUDA = 12090  # CUDA 12.9, as the driver reports it.
_INSTALL = "pip install '.[cute]' in the checkout"

_lock = threading.Lock()  # The DSL keeps global state while it traces.
_functions: dict[str, _Function] = {}  # The kernels that this process has loaded, by their cache keys.


@cache
def why_no_dsl() -> str | None:
    """Returns why the DSL cannot be used, or None if it imports and is new enough."""
    try:
        version = importlib.import_module("cutlass").__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_DSL:
            return f"needs CuTe DSL {_OLDEST_DSL[0]}.{_OLDEST_DSL[1]} or later, not {version}: {_INSTALL}"
        importlib.import_module("tvm_ffi")
        importlib.import_module(f"{__package__}.dsl.entry")
    except Exception as error:  # A broken install can raise anything.
        return f"cannot import the CuTe DSL ({type(error).__name__}: {error}): {_INSTALL}"
    return None


@cache
def why_driver_too_old() -> str | None:
    from cuda.bindings import driver  # The DSL depends on it.

    _, cuda = driver.cuDriverGetVersion()
    if cuda >= _OLDEST_DRIVER_CUDA:
        return None
    return f"needs driver 575 or later, and this one is for CUDA {cuda // 1000}.{cuda % 1000 // 10}"


@cache
def _toolchain() -> str:
    """Returns the part of a cache key that all kernels share: a hash of our sources, and tool versions."""
    import cutlass
    import tvm_ffi

    package = Path(__file__).parents[2]
    paths = [*package.glob("_core/*.py"), package / "_backends/gpu.py", *package.glob("**/cute/**/*.py")]
    source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths)))
    cuda = getattr(cutlass, "CUDA_VERSION", None)
    return f"{source.hexdigest()} {cutlass.__version__} {cuda} {tvm_ffi.__version__} {platform.machine()}"


class _Function:
    """A compiled kernel, which the DSL loads at its first launch while it holds a process-wide spin lock.

    The DSL (4.7) never releases that lock if two threads race to load one kernel, or if a load fails. So
    first launches are serialized, and once one has failed, later first launches raise instead of hanging.
    """

    failure: str | None = None  # Set on the class, once any first launch has failed.

    def __init__(self, compiled: Callable[..., None]) -> None:
        self._compiled = compiled
        self.launch: Callable[..., None] = self._first_launch

    def _first_launch(self, *arguments: Any) -> None:
        with _lock:
            if self.launch is not self._compiled and _Function.failure:
                raise RuntimeError(f"the cute backend {_Function.failure}")
            try:
                self._compiled(*arguments)
            except Exception as error:
                _Function.failure = f"can load no more kernels in this process, since one failed: {error}"
                raise
            self.launch = self._compiled


def why_broken() -> str | None:
    """Returns why the DSL is unusable, because it is missing or a kernel failed to load, or else None."""
    return why_no_dsl() or _Function.failure


def _load(launch: Launch, architecture: int, key: str) -> Any:
    """Returns the compiled function from the disk cache, after compiling it if it is not there."""
    from .dsl import entry

    # The DSL exports to a file and loads from one. Its name for the code must be unique in the process.
    symbol = f"redux_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        if (code := disk_cache.read("cute", key)) is not None:
            path.write_bytes(code)
        else:
            with announcing_a_long_wait():
                entry.compile_launch(launch, architecture).export_to_c(str(path), symbol)
            disk_cache.write("cute", key, path.read_bytes())
        return entry.load(str(path), symbol)


def bind(launch: Launch, architecture: int) -> Callable[..., None]:
    """Returns a function that makes this launch, given three addresses and a stream."""
    import tvm_ffi

    key = f"{launch.body} {launch.registers} {launch.variant!r} sm_{architecture} {_toolchain()}"
    with _lock:
        if key not in _functions:
            _functions[key] = _Function(_load(launch, architecture, key))
    function, numbers = _functions[key], tvm_ffi.convert(launch.numbers)
    return lambda first, second, out, stream: function.launch(numbers, first, second, out, stream)
