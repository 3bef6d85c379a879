"""Notices the calls whose bits `invariant` has not fixed: warns, raises, or reports them to an audit.

Each operator that may make such a call gets a kernel, its `Watcher`. table.py says which operators those are.

A *cover* stands in for one of torch's operators under `invariant`, to make its bits reproducible
(`_runtime/covers.py`). A call that its cover accepts needs no report. A *bypassed* operator is one that torch
calls only from inside an operator that has a cover.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch_reduce_ops._core.torch_private.compiler import compiler_records_this_call
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import base_name, has_own_kernels, is_composite
from torch_reduce_ops._runtime.cover_utils import has_floats, tensors_in
from torch_reduce_ops._runtime.covers import BACKEND_SELECT, PYTHON_KEY, Args, Function, Kwargs

from ..notices import Watch
from .dispatcher import Kernel
from .table import COLLECTIVE_NAMESPACES, Status, computing_cover, status_of

_BATCH_RISK = "its bits may depend on the batch"
_RANKS_RISK = (
    "its bits may depend on the number of ranks. Sum gradients with torch_reduce_ops.distributed.accumulate, "
    "and other tensors with torch_reduce_ops.distributed.all_reduce"
)


@dataclass(frozen=True)
class Watcher:
    """The kernel that watches one operator at one dispatch key. It passes every call on."""

    watch: Watch
    operator: OpOverload
    status: Status
    only_when_compiling: bool

    def _is_harmless(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether a call needs no report."""
        if self.only_when_compiling and not compiler_records_this_call():
            return True
        tensors, cover = tensors_in(args, kwargs), computing_cover(self.operator)
        return (
            getattr(self.watch.thread, "is_in_noticed_call", False)  # Only the outermost call is reported.
            or not has_floats(tensors, kwargs)
            or all(tensor.is_meta for tensor in tensors)
            or (cover is not None and cover.accepts(args, kwargs))
            or is_composite(self.operator)
        )

    def __call__(self, next_kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_harmless(args, kwargs):
            return next_kernel(*args, **kwargs)
        # An audit runs no covers, so it meets bypassed operators where `invariant` would not.
        if self.watch.covering or self.status is not Status.BYPASSED:
            is_collective = self.operator.namespace in COLLECTIVE_NAMESPACES
            self.watch.notice(base_name(self.operator), _RANKS_RISK if is_collective else _BATCH_RISK)
        with self.watch.unnoticed():
            return next_kernel(*args, **kwargs)


def skip_watcher(next_kernel: partial[Any]) -> partial[Any]:
    """Returns the kernel after `next_kernel` if that is a watcher, for a call that a cover has accepted.

    The watcher would only ask the cover again.
    """
    return next_kernel.args[0] if isinstance(next_kernel.func, Watcher) else next_kernel


def watcher_kernels(watch: Watch, operators: Iterable[OpOverload]) -> Iterator[Kernel]:
    """Yields the watchers of those operators that need them."""
    for operator in filter(has_own_kernels, operators):
        status = status_of(operator)
        if status is Status.INVARIANT:
            continue
        # Eager calls are watched at BACKEND_SELECT. Calls that are being compiled are watched at PYTHON_KEY,
        # since the compiler may generate code for them that never passes the dispatcher again.
        keys = [PYTHON_KEY] if status is Status.COVERED_WHEN_TRACED else [PYTHON_KEY, BACKEND_SELECT]
        for key in keys:
            watcher = Watcher(watch, operator, status, only_when_compiling=key == PYTHON_KEY)
            yield Kernel(operator, key, watcher, only_floats=True)
