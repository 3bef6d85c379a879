"""Keeps the list of the `invariant`, `audit` and `override_torch` that are entered, and puts them in effect.

Each entry is a `Request` for some layers of kernels (dispatcher.py). After every entry and exit, `_apply`
works out the whole state anew from the open requests. So they may end in any order and on any thread, and
an interruption cannot leave the switch halfway.

Those three together are *the switch*. A *layer* is a set of dispatcher kernels that is turned on and off as a
whole. It holds either *covers*, which make torch's operators reproducible, or *watchers*, which report the
calls that no cover takes.
"""

from __future__ import annotations

import atexit
import os
import threading
import uuid
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from torch_reduce_ops._core.after_import import after_import
from torch_reduce_ops._core.swap import Switchable
from torch_reduce_ops._core.torch_private import compiler
from torch_reduce_ops._core.torch_private.eager import CAUSAL_BIAS_MODULE
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import all_operators, has_own_kernels, on_new_operators
from torch_reduce_ops._runtime.checkpoints import guarding_checkpoints

from .. import prepare_inductor
from ..notices import WATCH as _watch
from ..notices import Report
from .causal_bias import fused_causal_bias
from .cover_kernels import cover_kernels, cover_kernels_in_namespace
from .covers import DEFINING_MODULES
from .data_watchers import data_watcher_kernels
from .dispatcher import KernelTable, Layer
from .outside_dispatcher import watch_code_outside_the_dispatcher
from .transformer_layers import transformer_fast_path_off
from .watch import watcher_kernels


class Request(NamedTuple):
    """What one open `invariant`, `audit` or `override_torch` asks for."""

    layers: Layer
    strict: bool = False
    allowed: frozenset[str] = frozenset()
    report: Report | None = None


_lock = threading.RLock()
_requests: dict[object, Request] = {}  # In the order in which they were entered.
# Each item is a change to one of torch's settings, and the condition under which it is active.
_settings: list[tuple[Switchable, Callable[[], bool]]] = []
# The operators outside `aten` that already have a watcher, or need none.
_classified_operators: set[OpOverload] = set()
_definitions_seen: int | None = None  # The number of operators that were defined at the last search.


@cache
def _kernel_table() -> KernelTable:
    return KernelTable()


def is_covering() -> bool:
    """Returns whether `invariant` is in effect."""
    return _watch.covering


def _compiled_code_key() -> tuple[object, ...]:
    """Returns the part of the state that compiled code depends on."""
    return _kernel_table().active_layers, _watch.strict, sorted(_watch.allowed), bool(_watch.reports)


def _update_settings() -> None:
    for setting, is_wanted in _settings:
        setting.set_active(is_wanted())


def _add_compiler_settings() -> None:
    def cache_tag() -> str:
        # An audit must see code being traced, so its tag matches nothing on disk.
        return f"torch_reduce_ops{_compiled_code_key()}{uuid.uuid4() if _watch.reports else ''}"

    added = [(setting, is_covering) for setting in compiler.inductor_rounding_as_eager()]
    added.append((compiler.compiler_cache_tag(cache_tag), lambda: bool(_kernel_table().active_layers)))
    # Warnings are given while a graph is traced, so no graph may come from the disk cache untraced. Under
    # `strict` that is not needed, since a graph that would warn raises, and is never cached.
    added.append((compiler.tracing_every_graph(), lambda: _watch.covering and not _watch.strict))
    with _lock:
        _settings.extend(added)
        _update_settings()


@cache
def _hook_into_the_compiler() -> None:
    """Ties compiled code to the switch's state, once the program has imported the compiler, which is slow."""
    reason = "invariant, audit or override_torch was entered or left"
    after_import("torch._dynamo", lambda: compiler.guard_compiled_code(_compiled_code_key, reason))
    after_import(compiler.INDUCTOR_CONFIG, _add_compiler_settings)
    prepare_inductor()


def _add_setting(setting: Switchable, is_wanted: Callable[[], bool]) -> None:
    with _lock:
        _settings.append((setting, is_wanted))
        _update_settings()


def _add_transformers_adapter() -> None:
    # These import the compiler, which is slow, but `transformers` has done so by now.
    from ..huggingface import Adapter
    from ..huggingface.triton_kernels import noticing_triton_kernels

    _add_setting(Adapter(), lambda: _watch.is_on)
    after_import("triton", lambda: _add_setting(noticing_triton_kernels(), lambda: _watch.is_on))


def _add_covers_in_namespace(namespace: str) -> None:
    with _lock:
        _kernel_table().add(Layer.INVARIANT_COVERS, cover_kernels_in_namespace(namespace))


@cache
def _register(layer: Layer) -> None:
    """Adds a layer's kernels and settings, the first time that it is wanted."""
    if layer is Layer.WATCHERS:
        aten_operators = all_operators(lambda namespace: namespace == "aten")
        _kernel_table().add(layer, watcher_kernels(_watch, aten_operators))
        watch_code_outside_the_dispatcher(_watch)
        _settings.append((on_new_operators(_watch_foreign_operators), lambda: _watch.is_on))
        after_import("transformers.modeling_utils", _add_transformers_adapter)
    elif layer is Layer.DATA_WATCHERS:
        _kernel_table().add(layer, data_watcher_kernels(_watch))
    else:
        _kernel_table().add(layer, cover_kernels(in_override=layer is Layer.OVERRIDE_COVERS))
    if layer is Layer.INVARIANT_COVERS:
        _settings.extend((setting, is_covering) for setting in transformer_fast_path_off())
        _settings.append((guarding_checkpoints(is_covering), is_covering))
        # These modules import the compiler, which is slow, so each is covered once the program imports it.
        after_import(CAUSAL_BIAS_MODULE, lambda: _add_setting(fused_causal_bias(), is_covering))
        for namespace, module in DEFINING_MODULES.items():
            after_import(module, partial(_add_covers_in_namespace, namespace))


def _watch_foreign_operators(operators: list[OpOverload]) -> None:
    """Adds watchers for operators outside `aten`. One that has no kernel yet is looked at again later."""
    with _lock:
        new = [operator for operator in operators if operator not in _classified_operators]
        _kernel_table().add(Layer.WATCHERS, watcher_kernels(_watch, new))
        _classified_operators.update(filter(has_own_kernels, new))


def _watch_operators_defined_meanwhile() -> None:
    """Searches for the operators that other packages have defined while nothing was watching."""
    global _definitions_seen
    if _definitions_seen is None or _definitions_seen != _kernel_table().count_definitions():
        _watch_foreign_operators(all_operators(lambda namespace: namespace != "aten"))
        _definitions_seen = _kernel_table().count_definitions()


def _apply() -> None:
    """Puts in effect what the requests ask for. If it is interrupted, calling it again finishes the job."""
    requests = list(_requests.values())
    layers = [layer for layer in Layer if any(layer in request.layers for request in requests)]
    # This comes first, since code that is compiled already is tied to the state before the change.
    if layers:
        _hook_into_the_compiler()
    for layer in layers:
        _register(layer)
    if Layer.WATCHERS in layers and not _watch.is_on:
        _watch_operators_defined_meanwhile()
    covering = [request for request in requests if Layer.INVARIANT_COVERS in request.layers]
    if not covering:
        _watch.warned.clear()
    _watch.covering, _watch.strict = bool(covering), bool(covering) and covering[-1].strict
    _watch.allowed = covering[-1].allowed if covering else frozenset()
    _watch.reports = [request.report for request in requests if request.report is not None]
    _kernel_table().activate(sum(layers))
    _update_settings()


def set_request(key: object, request: Request | None) -> None:
    """Adds or replaces a request, or with None removes it. If that is interrupted, it ends up removed."""

    def change(request: Request | None) -> None:
        # Without the compiler's lock, a graph that is being traced would hold operators of both states.
        with compiler.compile_lock(), _lock:
            _requests.pop(key, None)
            if request:
                _requests[key] = request
            _apply()

    try:
        change(request)
    except BaseException:
        change(None)
        raise


def enter(request: Request) -> Callable[[], None]:
    """Adds a request, and returns the function that removes it."""
    key = object()
    set_request(key, request)
    return partial(set_request, key, None)


@atexit.register
def _switch_off() -> None:
    """Restores torch's kernels at exit, since a `__del__` may run after torch has removed our operators."""
    if _requests:
        _requests.clear()
        _watch.covering = _watch.strict = False
        _kernel_table().activate(0)


def _after_fork_in_the_child() -> None:
    _lock.release()
    if _kernel_table.cache_info().currsize:  # Another thread may have been about to enter or leave.
        compiler.free_compile_lock_after_fork()


# A fork waits for an entry or an exit on another thread, which the child would otherwise inherit half done.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork_in_the_child
)
