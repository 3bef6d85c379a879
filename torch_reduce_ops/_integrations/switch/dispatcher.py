"""Swaps kernels of torch's operators in and out while other threads call them.

torch's dispatcher reads its table with no lock. A thread that has just read an entry would crash if the
Python kernel there were freed, so each Python kernel is registered once and for good.

With the C++ runtime, it is registered on a *shadow operator*, which has the same schema in a namespace of
ours: `redux_aten::sum` for `aten::sum`. A stateless C++ function on torch's operator calls the shadow while
it is wanted (csrc/switch/routes.h). Without the C++ runtime, the Python kernel stays on torch's operator, and
passes calls on to the original kernel while it is not wanted.

The kernels are *covers*, which make an operator's bits reproducible, and *watchers*, which report the calls
that no cover takes. The *C++ runtime* is the package's optional extension on torch's C++ ABI.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from enum import IntFlag
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from torch_reduce_ops._core.torch_private.compiler import resolved_kernels
from torch_reduce_ops._core.torch_private.lookup import KeySet, OpOverload
from torch_reduce_ops._core.torch_private.operators import (
    below_backend_select,
    define_like,
    destroy_library,
    tensor_parameters,
)
from torch_reduce_ops._runtime import cpp_runtime
from torch_reduce_ops._runtime.covers import BACKEND_SELECT, PYTHON_KEY, FastPath, Function

from .wrapped_numbers import call_with_tensors


class Layer(IntFlag):
    """Kernels that come and go together. Where several layers have one for a call, the lowest runs first."""

    DATA_WATCHERS = 1  # The watchers that read a call's tensors, which only `audit` uses.
    INVARIANT_COVERS = 2  # The covers that only `invariant` uses.
    WATCHERS = 4
    OVERRIDE_COVERS = 8  # The covers that `override_torch` uses too.


class Kernel(NamedTuple):
    """A Python function for one operator and dispatch key.

    `function(next_kernel, *args, **kwargs)` takes a call, or passes it on. `next_kernel` is a
    `functools.partial`, either of the next active layer's function or of torch's original kernel.

    `fast_path` names a C++ function that takes the usual calls, so that they need not enter Python.
    """

    operator: OpOverload
    key: str
    function: Function
    only_floats: bool = False  # Whether C++ may skip `function` for a call that has no floats.
    fast_path: FastPath | None = None


class _Entry:
    """One entry of the dispatcher's table, with the kernel that each layer has there."""

    def __init__(self, operator: OpOverload, key: str, table: KernelTable) -> None:
        self.operator, self.key, self._table = operator, key, table
        self.kernels: dict[Layer, Kernel] = {}
        # Each item is (layer, function). The list is in reverse order of running.
        self._functions: list[tuple[int, Function]] = []
        if key == BACKEND_SELECT:
            self._original_kernel = below_backend_select(operator)
        else:
            self._original_kernel = torch.library.get_kernel(operator, key).call_boxed

    @cached_property
    def _tensor_positions(self) -> list[int]:
        return tensor_parameters(self.operator)

    def set_kernels(self, kernels: dict[Layer, Kernel]) -> None:
        self._functions = [(layer.value, kernels[layer].function) for layer in sorted(kernels, reverse=True)]
        self.kernels = kernels
        if self._table.native:
            self._table.native.set_route(*self._route_options())

    def _route_options(self) -> tuple[Any, ...]:
        """Returns the fields of a RouteOptions in csrc/switch/routes.h.

        They are the operator's name, the dispatch key, a bit for each layer with a kernel here,
        `only_floats`, the lowest layer that has a fast path (or 0), and that fast path's name and target.
        """
        only_floats = all(kernel.only_floats for kernel in self.kernels.values())
        fast_paths = [(layer, kernel.fast_path) for layer, kernel in self.kernels.items() if kernel.fast_path]
        fast_path_layer, fast_path = min(fast_paths, default=(0, FastPath("")))
        return self.operator.name(), self.key, sum(self.kernels), only_floats, fast_path_layer, *fast_path

    def run(self, keyset: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        """The kernel that is registered. It chains the active layers' functions before torch's kernel."""
        active_layers = self._table.active_layers
        kernel = partial(self._original_kernel, keyset)
        # An active kernel at any other key deals with the numbers of a call such as `x // 2` itself.
        if self.key == PYTHON_KEY or not any(layer & active_layers for layer, _ in self._functions):
            kernel = partial(call_with_tensors, self._tensor_positions, kernel)
        for layer, function in self._functions:
            if layer & active_layers:
                kernel = partial(function, kernel)
        return kernel(*args, **kwargs)


class _ReplacedOperator:
    """An operator's entries, and the library that holds their Python kernels."""

    def __init__(self, operator: OpOverload, has_shadow: bool) -> None:
        self.operator = operator
        self.entries: dict[str, _Entry] = {}  # By dispatch key.
        namespace = f"redux_{operator.namespace}" if has_shadow else operator.namespace
        self.library = torch.library.Library(namespace, "FRAGMENT")
        self._registered_on = define_like(self.library, operator) if has_shadow else operator

    def register(self, entry: _Entry) -> None:
        self.library.impl(self._registered_on, entry.run, entry.key, with_keyset=True, allow_override=True)
        self.entries[entry.key] = entry


class KernelTable:
    """All the kernels that we have added to the dispatcher, and which layers of them are active.

    Every method may be interrupted, as by Ctrl-C, and called again.
    """

    def __init__(self) -> None:
        library = cpp_runtime.load()
        # This is the module of the C++ runtime, or None if that could not be loaded.
        self.native = None if isinstance(library, str) else library
        self.active_layers = 0  # A bit for each layer.
        self._operators: dict[str, _ReplacedOperator] = {}  # By name.
        # By operator name, the caches in which torch's tracing keeps the kernels that it has looked up. They
        # are cleared whenever the active layers change, since C++ then swaps kernels in or out.
        self._tracing_caches: dict[str, dict[Any, Any]] = {}

    def count_definitions(self) -> int | None:
        """Returns a number that grows whenever an operator is defined, or None without the C++ runtime."""
        return int(self.native.count_definitions()) if self.native else None

    def add(self, layer: Layer, kernels: Iterable[Kernel]) -> None:
        """Adds kernels to a layer. They run whenever that layer is active."""
        by_operator: dict[OpOverload, dict[str, Kernel]] = defaultdict(dict)
        for kernel in kernels:
            if torch.version.cuda or "CUDA" not in kernel.key:
                by_operator[kernel.operator][kernel.key] = kernel
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator, by_key in by_operator.items():
                self._add_to_operator(layer, operator, by_key)

    def _add_to_operator(self, layer: Layer, operator: OpOverload, by_key: dict[str, Kernel]) -> None:
        name = operator.name()
        if name in self._operators and self._operators[name].operator is not operator:
            self._forget(name)  # Another package has defined its operator anew.
        if name not in self._operators:
            self._operators[name] = _ReplacedOperator(operator, has_shadow=self.native is not None)
        replaced = self._operators[name]
        # All original kernels are looked up first: a device's kernel changes its autograd key's fallback.
        new_entries = [_Entry(operator, key, self) for key in by_key if key not in replaced.entries]
        for entry in new_entries:
            replaced.register(entry)
        for key, kernel in by_key.items():
            entry = replaced.entries[key]
            entry.set_kernels({**entry.kernels, layer: kernel})
        resolved_kernels(operator).clear()
        if set(by_key) - {BACKEND_SELECT, PYTHON_KEY}:  # The C++ kernels at those two keys stay for good.
            self._tracing_caches[name] = resolved_kernels(operator)

    def _forget(self, name: str) -> None:
        replaced = self._operators[name]
        for entry in replaced.entries.values():
            entry.set_kernels({})
        destroy_library(replaced.library)
        del self._operators[name]

    def activate(self, layers: int) -> None:
        """Puts these layers in effect, and no others."""
        self.active_layers = layers
        if self.native:
            self.native.activate_layers(layers)
        for cache in self._tracing_caches.values():
            cache.clear()
