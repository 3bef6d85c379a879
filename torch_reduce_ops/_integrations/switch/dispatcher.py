"""Swaps kernels of torch's operators in and out while other threads call them.

torch's dispatcher reads its table with no lock. A thread that has just read an entry would crash if the
Python kernel there were freed, so each is registered once and for good. With the shortcut library, that is
on a twin of the operator, and a stateless C++ function calls the twin while it is wanted. Without the
library, the Python kernel stays on the operator itself, and passes calls on to torch's when unwanted.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from enum import IntFlag
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_reduce_ops._core.torch_private.compiler import resolved_kernels
from torch_reduce_ops._core.torch_private.eager import (
    define_twin,
    destroy,
    past_backend_select,
    with_version_counting,
)
from torch_reduce_ops._core.torch_private.lookup import KeySet, OpOverload
from torch_reduce_ops._runtime import cpp_runtime

Function = Callable[..., Any]

BEFORE_DEVICE = "BackendSelect"
"""The last dispatch key that every call passes, whatever its device and whether or not autograd is on."""


class Layer(IntFlag):
    """Kernels that come and go together. Where several layers have one for a call, the lowest runs first."""

    COVERS = 1
    WATCHERS = 2
    SUMS = 4


LAYERS = Layer.COVERS, Layer.WATCHERS, Layer.SUMS


class AtenKernel(NamedTuple):
    """For each dispatch key, `run(original, *args, **kwargs)` takes the call or passes it on to `original`.

    The other fields let C++ handle the common calls without entering Python (csrc/switch/twins.h).
    """

    operator: OpOverload
    keys: dict[str, Function]
    only_floats: bool = False  # Whether `run` passes on every call that has no floats.
    namesake: str = ""  # Our operator, if `run` only hands it the calls on plain floats.
    out_overload: str = ""  # The `out=` form, if `run` only gives torch's CPU kernel whole vectors.


class _Entry:
    """One place in the dispatcher's table."""

    def __init__(self, operator: OpOverload, key: str, owner: Replacements) -> None:
        self.operator, self.key, self._owner = operator, key, owner
        self._kernels: dict[Layer, AtenKernel] = {}
        self._chains: dict[int, list[Function]] = {}  # By the active layers. The last to run comes first.
        if key == BEFORE_DEVICE:
            self._original = past_backend_select(operator)
        else:
            self._original = with_version_counting(
                operator, key, torch.library.get_kernel(operator, key).call_boxed
            )

    def set_kernels(self, kernels: dict[Layer, AtenKernel]) -> None:
        in_order = sorted(kernels.items(), reverse=True)
        self._chains = {
            active: [kernel.keys[self.key] for layer, kernel in in_order if layer.value & active]
            for active in range(2 ** len(LAYERS))
        }
        self._kernels = kernels

    def add(self, layer: Layer, kernel: AtenKernel) -> None:
        self.set_kernels({**self._kernels, layer: kernel})

    def route(self) -> tuple[Any, ...]:
        """The fields of a RouteOptions in csrc/switch/twins.h."""
        native = {layer: each for layer, each in self._kernels.items() if each.namesake or each.out_overload}
        namesake, out_overload = next(
            ((each.namesake, each.out_overload) for each in native.values()), ("", "")
        )
        only_floats = all(each.only_floats for each in self._kernels.values())
        return (
            self.operator.name(),
            self.key,
            sum(self._kernels),
            only_floats,
            sum({*native, Layer.COVERS}),  # C++ knows which operators have a quick cover.
            namesake,
            out_overload,
        )

    def run(self, keyset: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(self._original, keyset)
        for function in self._chains.get(self._owner.active, ()):
            call = partial(function, call)
        return call(*args, **kwargs)


class _Replaced:
    """An operator's entries, and the library that holds their Python kernels."""

    def __init__(self, operator: OpOverload, on_a_twin: bool) -> None:
        self.operator, self.entries = operator, dict[str, _Entry]()
        self.library = torch.library.Library("redux_" * on_a_twin + operator.namespace, "FRAGMENT")
        self.name = define_twin(self.library, operator) if on_a_twin else operator


class Replacements:
    """Every method may be interrupted, as by Ctrl-C, and called again."""

    def __init__(self) -> None:
        loaded = cpp_runtime.load()
        self._native = None if isinstance(loaded, str) else loaded
        self._by_name: dict[str, _Replaced] = {}
        self._resolved_kernels: dict[str, dict[Any, Any]] = {}
        self.active = 0  # A bit for each layer.

    def count_definitions(self) -> int | None:
        """It grows whenever an operator is defined. None if nothing counts them."""
        return int(self._native.count_definitions()) if self._native else None

    def add(self, layer: Layer, kernels: Iterable[AtenKernel]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for kernel in kernels:
                self._add(layer, kernel)

    def _add(self, layer: Layer, kernel: AtenKernel) -> None:
        operator, name = kernel.operator, kernel.operator.name()
        if name in self._by_name and self._by_name[name].operator is not operator:
            self._forget(name)  # Another package has defined its operator anew.
        if name not in self._by_name:
            self._by_name[name] = _Replaced(operator, self._native is not None)
        replaced, keys = (
            self._by_name[name],
            [key for key in kernel.keys if torch.version.cuda or "CUDA" not in key],
        )
        # All are looked up first: a device's kernel changes what its autograd key falls back to.
        for entry in [_Entry(operator, key, self) for key in keys if key not in replaced.entries]:
            replaced.library.impl(replaced.name, entry.run, entry.key, with_keyset=True, allow_override=True)
            replaced.entries[entry.key] = entry
        for key in keys:
            replaced.entries[key].add(layer, kernel)
            if self._native:
                self._native.set_route(*replaced.entries[key].route())
        resolved_kernels(operator).clear()
        if set(keys) - {BEFORE_DEVICE, "Python"}:  # Only the kernels at other keys come and go.
            self._resolved_kernels[name] = resolved_kernels(operator)

    def _forget(self, name: str) -> None:
        old = self._by_name[name]
        for entry in old.entries.values():
            entry.set_kernels({})
            if self._native:
                self._native.set_route(*entry.route())
        destroy(old.library)
        del self._by_name[name]

    def switch(self, active: int) -> None:
        self.active = active
        if self._native:
            self._native.switch_layers(active)
        for each in self._resolved_kernels.values():
            each.clear()
