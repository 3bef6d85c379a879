"""`invariant`, `audit` and `override_torch`: which of them are entered, and what is in effect for that."""

from __future__ import annotations

import inspect
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch

from torch_reduce_ops._core.after_import import after_import
from torch_reduce_ops._core.scope import Scope
from torch_reduce_ops._core.torch_private.compiler import (
    INDUCTOR_CONFIG,
    compile_lock,
    compiler_cache_tag,
    guard_compiled_code,
    inductor_rounding_as_eager,
)
from torch_reduce_ops._core.torch_private.operators import all_operators, hearing_of_new_operators

from .covers import cover_kernels
from .dispatcher import Layer, Replacements
from .report import Report
from .sums import sum_kernels, sums_past_the_watchers
from .watch import Watch, watchers


class _Entry(NamedTuple):
    layers: tuple[Layer, ...]
    strict: bool = False
    report: Report | None = None


_lock = threading.RLock()
_entries: dict[object, _Entry] = {}  # In the order in which they were entered.
_undo: dict[Layer, ExitStack] = {}
_watch = Watch()
_compiler_settings = ExitStack()


def _state() -> tuple[object, ...]:
    return tuple(_replacements().active), _watch.strict, bool(_watch.reports)


@cache
def _replacements() -> Replacements:
    return Replacements()


def _set_up_the_compiler() -> None:
    with _lock:
        _compiler_settings.close()
        if _entries:  # An audit must see code being traced, so it finds none on disk.
            tag = f"torch_reduce_ops{_state()}{uuid.uuid4() if _watch.reports else ''}"
            _compiler_settings.enter_context(compiler_cache_tag(tag))
        if _watch.covering:
            _compiler_settings.enter_context(inductor_rounding_as_eager())


@cache
def _follow_the_compiler() -> None:
    """Importing it takes seconds, so that is left to the program."""
    reason = "invariant, audit or override_torch was entered or left"
    after_import("torch._dynamo", lambda: guard_compiled_code(_state, reason))
    after_import(INDUCTOR_CONFIG, _set_up_the_compiler)


@cache
def _register(layer: Layer) -> None:
    if layer is Layer.WATCHERS:
        _replacements().add(layer, watchers(_watch, all_operators(lambda namespace: namespace == "aten")))
    elif layer is Layer.COVERS:
        _replacements().add(layer, [*cover_kernels(), *sums_past_the_watchers()])
    else:
        _replacements().add(layer, sum_kernels())


@contextmanager
def _in_effect(layer: Layer) -> Iterator[None]:
    _register(layer)
    with ExitStack() as undo:
        if layer is Layer.COVERS:
            _watch.warned.clear()
            # The fused path of nn.MultiheadAttention calls none of the operators that are covered.
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        elif layer is Layer.WATCHERS:
            _watch_others(all_operators(lambda namespace: namespace != "aten"))
            undo.enter_context(hearing_of_new_operators(_watch_others))
        yield


def _watch_others(operators: list[object]) -> None:
    with _lock:
        _replacements().add(Layer.WATCHERS, watchers(_watch, operators))


def _apply() -> None:
    entries = list(_entries.values())
    wanted = [layer for layer in Layer if any(layer in each.layers for each in entries)]
    if wanted:  # First, since code that is compiled already is tied to the state as it is now.
        _follow_the_compiler()
    for layer in wanted:
        if layer not in _undo:
            undo = ExitStack()
            undo.enter_context(_in_effect(layer))
            _undo[layer] = undo
    covering = [each for each in entries if Layer.COVERS in each.layers]
    _watch.covering, _watch.strict = bool(covering), bool(covering) and covering[-1].strict
    _watch.reports = [each.report for each in entries if each.report is not None]
    if wanted != list(_replacements().active):
        _replacements().switch(wanted)
    for layer in [each for each in _undo if each not in wanted]:
        _undo.pop(layer).close()
    _set_up_the_compiler()


def _set(key: object, entry: _Entry | None) -> None:
    # Code that was being compiled meanwhile would hold some operators of each kind.
    with compile_lock(), _lock:
        _entries.pop(key, None)
        if entry:
            _entries[key] = entry
        try:
            _apply()
        except BaseException:
            _entries.pop(key, None)
            _apply()
            raise


def _enter(entry: _Entry) -> Callable[[], None]:
    _set(key := object(), entry)
    return partial(_set, key, None)


def _flag(function: str, name: str, value: object) -> bool:
    if not isinstance(value, bool):
        hint = f" As a decorator it needs parentheses: @{function}()" * callable(value)
        raise TypeError(f"{function}: {name} must be a bool, but got {value!r}.{hint}")
    return value


def invariant(strict: bool = False) -> Scope:
    """Sends torch's operators with a sum inside to ours, so that a model's bits do not depend on its batch.

    It holds for the whole process, and nests. An operator that it cannot vouch for warns once, or with
    `strict` raises.
    """
    return Scope(partial(_enter, _Entry(tuple(Layer), _flag("invariant", "strict", strict))))


def set_invariant(enabled: bool, strict: bool = False) -> None:
    """Turns `invariant` on until it is turned off again. A `with invariant()` that is open stays so."""
    entry = _Entry(tuple(Layer), _flag("set_invariant", "strict", strict))
    _set(set_invariant, entry if _flag("set_invariant", "enabled", enabled) else None)


def is_invariant() -> bool:
    return _watch.covering


@contextmanager
def audit() -> Iterator[Report]:
    """Changes no result, and reports the operators that ran and that `invariant` does not vouch for."""
    report = Report()
    with Scope(partial(_enter, _Entry((Layer.WATCHERS,), report=report))):
        yield report


def override_torch(*mistaken: None) -> Scope:
    """Sends torch's `sum`, `mean`, `nansum`, `prod` and `linalg.vector_norm` of floats to these operators.

    It holds for the whole process, from the first entry to the last exit. `invariant` also reaches the
    operators that sum inside their own kernels, such as matrix products, attention and softmax.
    """
    if mistaken:
        raise TypeError(
            f"override_torch takes no arguments, but got {mistaken[0]!r}. "
            "As a decorator it needs parentheses: @override_torch()"
        )
    return Scope(partial(_enter, _Entry((Layer.SUMS,))))


override_torch.__signature__ = inspect.Signature()  # type: ignore[attr-defined]
