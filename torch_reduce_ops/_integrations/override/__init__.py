"""`override_torch`: sends torch's own sums to these operators."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache

from torch_reduce_ops._core.after_import import after_import
from torch_reduce_ops._core.scope import Scope
from torch_reduce_ops._core.torch_private.compiler import (
    compile_lock,
    compiler_cache_tag,
    guard_compiled_code,
)

from .dispatcher import Replacement
from .kernels import aten_kernels

_lock = threading.Lock()
_entries = 0
_undo = ExitStack()


@cache
def _replacement() -> Replacement:
    replacement = Replacement(aten_kernels())
    reason = "override_torch was entered or left"
    after_import("torch._dynamo", lambda: guard_compiled_code(lambda: replacement.active, reason))
    return replacement


def _enter() -> Callable[[], None]:
    global _entries, _undo
    # Code that was being compiled meanwhile would hold some sums of each kind.
    with compile_lock(), _lock:
        if not _entries:
            with ExitStack() as undo:
                undo.enter_context(compiler_cache_tag("torch_reduce_ops.override_torch"))
                undo.enter_context(_replacement().in_effect())
                _undo = undo.pop_all()
        _entries += 1
    return _exit


def _exit() -> None:
    global _entries
    with compile_lock(), _lock:
        _entries -= 1
        if not _entries:
            _undo.close()


def override_torch(*mistaken: None) -> Scope:
    """Sends torch's `sum`, `mean`, `nansum`, `prod` and `linalg.vector_norm` of floats to these operators.

    It holds for the whole process, from the first entry to the last exit. It does not reach operators
    that sum inside their own kernels, such as matrix products, attention and softmax.
    """
    if mistaken:
        raise TypeError(
            f"override_torch takes no arguments, but got {mistaken[0]!r}. "
            "As a decorator it needs parentheses: @override_torch()"
        )
    return Scope(_enter)


override_torch.__signature__ = inspect.Signature()  # type: ignore[attr-defined]
