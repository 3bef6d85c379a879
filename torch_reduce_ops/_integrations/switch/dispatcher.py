"""Swaps kernels of torch's operators in and out while other threads call them.

torch's dispatcher reads its table with no lock. A thread that has just read an entry would crash if the
Python kernel there were freed, so each is registered once and for good. With the shortcut library, that is
on a twin of the operator, and what comes and goes is a stateless C++ function that calls the twin. Without
it, the Python kernel stays on the operator itself, and passes calls on to torch's while it is not wanted.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_reduce_ops._core.torch_private.compiler import forget_resolved_kernels
from torch_reduce_ops._core.torch_private.eager import define_twin, destroy, past_backend_select
from torch_reduce_ops._core.torch_private.lookup import KeySet, OpOverload
from torch_reduce_ops._runtime import shortcut

Function = Callable[..., Any]

BEFORE_DEVICE = "BackendSelect"
"""The last dispatch key that every call passes, whatever its device and whether or not autograd is on."""


class Layer(IntEnum):
    """Where several have a kernel for one operator, the first hears of a call first."""

    COVERS = 0
    WATCHERS = 1
    SUMS = 2


class AtenKernel(NamedTuple):
    """For each dispatch key, `run(torchs, *args, **kwargs)` takes the call or passes it on to `torchs`."""

    operator: OpOverload
    keys: dict[str, Function]
    # Whether `run` only passes a call on plain floats to our operator of that name, which C++ can do instead.
    to_namesake: bool = False


class _Entry:
    """One place in the dispatcher's table."""

    def __init__(self, operator: OpOverload, key: str) -> None:
        self.layers: dict[Layer, Function] = {}
        self.active: list[Function] = []  # The last to hear comes first.
        self.to_namesake: list[Function] = []
        is_last = key == BEFORE_DEVICE
        self._torchs = (
            past_backend_select(operator) if is_last else torch.library.get_kernel(operator, key).call_boxed
        )

    def forwarding(self) -> tuple[bool, bool]:
        """Whether calls come here, and whether the plainest may go straight to our namesake."""
        return bool(self.active), bool(self.active) and self.active[-1] in self.to_namesake

    def run(self, keyset: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(self._torchs, keyset)
        for function in self.active:
            call = partial(function, call)
        return call(*args, **kwargs)


class _Replaced:
    def __init__(self, operator: OpOverload, on_a_twin: bool) -> None:
        self.operator, self.entries = operator, dict[str, _Entry]()
        self._library = torch.library.Library("redux_" * on_a_twin + operator.namespace, "FRAGMENT")
        self._name = define_twin(self._library, operator) if on_a_twin else operator

    def add(self, layer: Layer, keys: dict[str, Function], to_namesake: bool) -> None:
        # All are looked up first: a device's kernel changes what its autograd key falls back to.
        new = {key: _Entry(self.operator, key) for key in keys if key not in self.entries}
        for key, entry in new.items():
            self._library.impl(self._name, entry.run, key, with_keyset=True, allow_override=True)
        self.entries |= new
        for key, function in keys.items():
            self.entries[key].layers[layer] = function
            self.entries[key].to_namesake += [function] * to_namesake


class Replacements:
    def __init__(self) -> None:
        loaded = shortcut.load()
        self._native = None if isinstance(loaded, str) else loaded
        self._by_name: dict[str, _Replaced] = {}
        self.active: Collection[Layer] = ()

    def add(self, layer: Layer, kernels: Iterable[AtenKernel]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator, keys, to_namesake in kernels:
                name = operator.name()
                if name in self._by_name and self._by_name[name].operator is not operator:
                    self._forget(name)  # Another package has defined its operator anew.
                if name not in self._by_name:
                    self._by_name[name] = _Replaced(operator, self._native is not None)
                wanted = {key: run for key, run in keys.items() if torch.version.cuda or "CUDA" not in key}
                if (
                    self._native
                    and BEFORE_DEVICE in wanted
                    and BEFORE_DEVICE not in self._by_name[name].entries
                ):
                    self._native.forward_to_twin(
                        name, BEFORE_DEVICE, False
                    )  # A twin's keys must all have kernels.
                self._by_name[name].add(layer, wanted, to_namesake)
                self._update(self._by_name[name])

    def _forget(self, name: str) -> None:
        old = self._by_name.pop(name)
        for entry in old.entries.values():
            entry.layers.clear()
        self._update(old)
        destroy(old._library)

    def _update(self, replaced: _Replaced) -> None:
        for key, entry in replaced.entries.items():
            active = [
                entry.layers[each] for each in reversed(Layer) if each in entry.layers and each in self.active
            ]
            before, entry.active = entry.forwarding(), active
            if entry.forwarding() != before:
                if self._native:
                    self._native.forward_to_twin(replaced.operator.name(), key, *entry.forwarding())
                forget_resolved_kernels(replaced.operator)

    def switch(self, active: Collection[Layer]) -> None:
        self.active = active
        for each in self._by_name.values():
            self._update(each)
