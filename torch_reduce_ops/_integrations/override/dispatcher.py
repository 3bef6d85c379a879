"""Swaps kernels of aten in and out while other threads call them.

torch's dispatcher reads its table with no lock. A thread that has just read an entry would crash if the
Python kernel there were freed, so each is registered once and for good. With the shortcut library, that is
on a twin of the operator, and what comes and goes is a stateless C++ function that calls the twin. Without
it, the Python kernel stays on the operator itself, and passes calls on to torch's while it is not wanted.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from torch_reduce_ops._core.torch_private.compiler import forget_resolved_kernels
from torch_reduce_ops._core.torch_private.eager import define_twin
from torch_reduce_ops._core.torch_private.lookup import KeySet, OpOverload
from torch_reduce_ops._runtime import shortcut


class AtenKernel(NamedTuple):
    """For each dispatch key, `run(torchs, *args, **kwargs)` takes the call or passes it on to `torchs`."""

    operator: OpOverload
    keys: dict[str, Callable[..., Any]]


class Replacement:
    def __init__(self, kernels: Iterable[AtenKernel]) -> None:
        self.active = False
        self._kernels = list(kernels)
        loaded = shortcut.load()
        self._native = None if isinstance(loaded, str) else loaded
        self._library = torch.library.Library("redux_aten" if self._native else "aten", "FRAGMENT")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for each in self._kernels:
                name = define_twin(self._library, each.operator) if self._native else each.operator
                # All are looked up first: a device's kernel changes what its autograd key falls back to.
                for key, function in [(key, self._switched(each, key)) for key in each.keys]:
                    self._library.impl(name, function, key, with_keyset=True, allow_override=True)

    def _switched(self, kernel: AtenKernel, key: str) -> Callable[..., Any]:
        ours, torchs = kernel.keys[key], torch.library.get_kernel(kernel.operator, key)

        def run(keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
            def call_torchs(*args: Any, **kwargs: Any) -> Any:
                return torchs.call_boxed(keyset, *args, **kwargs)

            return ours(call_torchs, *args, **kwargs) if self.active else call_torchs(*args, **kwargs)

        return run

    def _switch(self, active: bool) -> None:
        self.active = active
        if self._native:
            entries = [(each.operator.name(), key) for each in self._kernels for key in each.keys]
            self._native.forward_to_twins(tuple(entries) if active else ())
        forget_resolved_kernels(each.operator for each in self._kernels)

    @contextmanager
    def in_effect(self) -> Iterator[None]:
        try:
            self._switch(True)
            yield
        finally:
            self._switch(False)
