"""`invariant`, `audit` and `override_torch`: which of them are entered, and what is in effect for that."""

from __future__ import annotations

import atexit
import inspect
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from operator import or_
from typing import NamedTuple

from torch_reduce_ops._core.after_import import after_import
from torch_reduce_ops._core.scope import Scope
from torch_reduce_ops._core.swap import Swap
from torch_reduce_ops._core.torch_private.compiler import (
    INDUCTOR_CONFIG,
    compile_lock,
    compiler_cache_tag,
    free_compile_lock_after_fork,
    guard_compiled_code,
    inductor_rounding_as_eager,
    tracing_every_graph,
)
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import (
    all_operators,
    hearing_of_new_operators,
    reaches_a_device,
)

from .. import prepare_inductor
from .covers import cover_kernels
from .covers.fast_path import transformer_layers_on_their_ordinary_path
from .dispatcher import LAYERS, Layer, Replacements
from .report import Report
from .sums import sum_kernels, sums_before_the_watchers
from .unseen import watch_code_past_the_dispatcher
from .watch import Watch, watchers

_ALL_LAYERS = Layer.COVERS | Layer.WATCHERS | Layer.SUMS


class _Entry(NamedTuple):
    layers: Layer
    strict: bool = False
    report: Report | None = None


_lock = threading.RLock()
_entries: dict[object, _Entry] = {}  # In the order in which they were entered.
_watch = Watch()
_settings: list[tuple[Swap, Callable[[], bool]]] = []  # Each is held while its condition is true.
_other_operators: set[OpOverload] = set()  # Of other namespaces than aten, once they have been judged.
_definitions_seen: int | None = None


def _state() -> tuple[object, ...]:
    return _replacements().active, _watch.strict, bool(_watch.reports)


@cache
def _replacements() -> Replacements:
    return Replacements()


def _hold_settings() -> None:
    for setting, is_wanted in _settings:
        setting.hold(is_wanted())


def _add_compiler_settings() -> None:
    def tag() -> str:  # An audit must see code being traced, so it finds none on disk.
        return f"torch_reduce_ops{_state()}{uuid.uuid4() if _watch.reports else ''}"

    added = [(each, is_invariant) for each in inductor_rounding_as_eager()]
    added.append((compiler_cache_tag(tag), lambda: bool(_replacements().active)))
    # A warning comes while a graph is traced. Under `strict`, a graph that would warn never reaches the disk.
    added.append((tracing_every_graph(), lambda: _watch.covering and not _watch.strict))
    with _lock:
        _settings.extend(added)
        _hold_settings()


@cache
def _follow_the_compiler() -> None:
    """Importing it takes seconds, so that is left to the program."""
    reason = "invariant, audit or override_torch was entered or left"
    after_import("torch._dynamo", lambda: guard_compiled_code(_state, reason))
    after_import(INDUCTOR_CONFIG, _add_compiler_settings)
    prepare_inductor()


@cache
def _register(layer: Layer) -> None:
    if layer is Layer.WATCHERS:
        _replacements().add(layer, watchers(_watch, all_operators(lambda namespace: namespace == "aten")))
        watch_code_past_the_dispatcher(_watch)
        _settings.append((hearing_of_new_operators(_watch_others), lambda: _watch.is_on))
    elif layer is Layer.COVERS:
        _replacements().add(layer, [*cover_kernels(), *sums_before_the_watchers()])
        _settings.extend((each, is_invariant) for each in transformer_layers_on_their_ordinary_path())
    else:
        _replacements().add(layer, sum_kernels())


def _watch_others(operators: list[OpOverload]) -> None:
    with _lock:
        new = [each for each in operators if each not in _other_operators]
        _replacements().add(Layer.WATCHERS, watchers(_watch, new))
        _other_operators.update(filter(reaches_a_device, new))


def _watch_operators_defined_meanwhile() -> None:
    global _definitions_seen
    if _definitions_seen is None or _definitions_seen != _replacements().count_definitions():
        _watch_others(all_operators(lambda namespace: namespace != "aten"))
        _definitions_seen = _replacements().count_definitions()


def _apply() -> None:
    """Puts in effect what the entries ask for. If it is interrupted, calling it again finishes the job."""
    entries = list(_entries.values())
    wanted = reduce(or_, (each.layers for each in entries), Layer(0))
    if wanted:  # First, since code that is compiled already is tied to the state as it is now.
        _follow_the_compiler()
    for layer in LAYERS:
        if layer in wanted:
            _register(layer)
    if Layer.WATCHERS in wanted and not _watch.is_on:
        _watch_operators_defined_meanwhile()
    covering = [each for each in entries if Layer.COVERS in each.layers]
    if not covering:
        _watch.warned.clear()
    _watch.covering, _watch.strict = bool(covering), bool(covering) and covering[-1].strict
    _watch.reports = [each.report for each in entries if each.report is not None]
    _replacements().switch(wanted.value)
    _hold_settings()


def _set(key: object, entry: _Entry | None) -> None:
    """Adds, replaces or removes an entry. If that fails or is interrupted, the entry ends up removed."""

    def change(entry: _Entry | None) -> None:
        # Code that was being compiled meanwhile would hold some operators of each kind.
        with compile_lock(), _lock:
            _entries.pop(key, None)
            if entry:
                _entries[key] = entry
            _apply()

    try:
        change(entry)
    except BaseException:
        change(None)
        raise


@atexit.register
def _switch_off() -> None:
    """torch's own exit handler comes later, and removes our operators. A `__del__` after it needs torch's."""
    if _entries:
        _entries.clear()
        _watch.covering = _watch.strict = False
        _replacements().switch(0)


def _after_fork_in_the_child() -> None:
    _lock.release()
    if _replacements.cache_info().currsize:  # Another thread may have been about to enter or leave.
        free_compile_lock_after_fork()


# A fork waits for an entry or an exit on another thread, which the child would otherwise inherit half done.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork_in_the_child
)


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
    return Scope(partial(_enter, _Entry(_ALL_LAYERS, _flag("invariant", "strict", strict))))


def set_invariant(enabled: bool, strict: bool = False) -> None:
    """Turns `invariant` on until it is turned off again. A `with invariant()` that is open stays so."""
    entry = _Entry(_ALL_LAYERS, _flag("set_invariant", "strict", strict))
    _set(set_invariant, entry if _flag("set_invariant", "enabled", enabled) else None)


def is_invariant() -> bool:
    return _watch.covering


@contextmanager
def audit() -> Iterator[Report]:
    """Changes no result, and reports the operators that ran and that `invariant` does not vouch for."""
    report = Report()
    with Scope(partial(_enter, _Entry(Layer.WATCHERS, report=report))):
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
    return Scope(partial(_enter, _Entry(Layer.SUMS)))


override_torch.__signature__ = inspect.Signature()  # type: ignore[attr-defined]
