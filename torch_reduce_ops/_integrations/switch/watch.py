"""Notices calls that `invariant` does not vouch for: warns, raises, or reports them to an audit."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch_reduce_ops._core.torch_private.compiler import compiler_records_this_call
from torch_reduce_ops._core.torch_private.operators import is_composite, reaches_a_device

from .covers.cover import has_floats, tensors_in
from .dispatcher import BEFORE_DEVICE, AtenKernel, Function
from .report import Report, callers_line
from .table import COLLECTIVES, Verdict, is_covered_call, verdict_on

_IN_A_BATCH = "its bits may depend on the batch"
_ACROSS_RANKS = (
    "its bits may depend on the number of ranks. Sum gradients with torch_reduce_ops.distributed.accumulate, "
    "and other tensors with torch_reduce_ops.distributed.all_reduce"
)


class Watch:
    def __init__(self) -> None:
        self.covering = self.strict = False
        self.reports: list[Report] = []
        self.warned: set[str] = set()
        self._thread = threading.local()

    @property
    def is_on(self) -> bool:
        return self.covering or bool(self.reports)

    def notice(self, name: str, risk: str = _IN_A_BATCH) -> None:
        for report in self.reports:
            report._add(name)
        message = f"torch_reduce_ops.invariant does not vouch for {name}: {risk}"
        if self.strict:
            raise RuntimeError(f"{message}. Without strict, this is a warning.")
        if self.covering and name not in self.warned:
            self.warned.add(name)
            warnings.warn_explicit(message, RuntimeWarning, *callers_line())

    def call(self, operator: Any, verdict: Verdict, torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in(args, kwargs)
        if (
            getattr(self._thread, "inside", False)
            or not has_floats(tensors, kwargs)
            or all(each.is_meta for each in tensors)
            or (
                verdict in (Verdict.COVERED, Verdict.COVERED_WHEN_TRACED)
                and is_covered_call(operator, args, kwargs)
            )
            or is_composite(operator)
        ):
            return torchs(*args, **kwargs)
        if self.covering or verdict is not Verdict.REPLACED:
            name = operator.name().partition(".")[0]
            self.notice(name, _ACROSS_RANKS if operator.namespace in COLLECTIVES else _IN_A_BATCH)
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
            keys: dict[str, Function] = {"Python": partial(_when_compiling, call)}
            if verdict is not Verdict.COVERED_WHEN_TRACED:
                keys[BEFORE_DEVICE] = call
            yield AtenKernel(operator, keys, only_floats=True)
