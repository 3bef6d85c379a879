"""Notices calls that `invariant` does not vouch for: warns, raises, or reports them to an audit."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch_reduce_ops._core.torch_private.compiler import compiler_records_this_call
from torch_reduce_ops._core.torch_private.operators import is_composite, reaches_a_device

from .covers.cover import tensors_in
from .dispatcher import BEFORE_DEVICE, AtenKernel, Function
from .report import Report, callers_line
from .table import Verdict, is_covered_call, verdict_on


class Watch:
    def __init__(self) -> None:
        self.covering = self.strict = False
        self.reports: list[Report] = []
        self.warned: set[str] = set()
        self._thread = threading.local()

    def _notice(self, name: str) -> None:
        for report in self.reports:
            report._add(name)
        message = f"torch_reduce_ops.invariant does not vouch for {name}: its bits may depend on the batch"
        if self.strict:
            raise RuntimeError(f"{message}. Without strict, this is a warning.")
        if self.covering and name not in self.warned:
            self.warned.add(name)
            warnings.warn_explicit(message, RuntimeWarning, *callers_line())

    def call(self, operator: Any, verdict: Verdict, torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in(args, kwargs)
        if (
            getattr(self._thread, "inside", False)
            or not any(
                (each.is_floating_point() or each.is_complex()) and not each.is_meta for each in tensors
            )
            or (verdict is Verdict.COVERED and is_covered_call(operator, args, kwargs))
            or is_composite(operator)
        ):
            return torchs(*args, **kwargs)
        if self.covering or verdict is not Verdict.REPLACED:
            self._notice(operator.name().partition(".")[0])
        self._thread.inside = True  # What it calls in turn is its own affair.
        try:
            return torchs(*args, **kwargs)
        finally:
            self._thread.inside = False


def _when_compiling(call: Function, torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A compiler may generate an operator's code, which then never passes the dispatcher."""
    return call(torchs, *args, **kwargs) if compiler_records_this_call() else torchs(*args, **kwargs)


def watchers(watch: Watch, operators: Iterable[Any]) -> Iterator[AtenKernel]:
    for operator in filter(reaches_a_device, operators):
        if (verdict := verdict_on(operator)) is not Verdict.VOUCHED:
            call = partial(watch.call, operator, verdict)
            yield AtenKernel(operator, {BEFORE_DEVICE: call, "Python": partial(_when_compiling, call)})
