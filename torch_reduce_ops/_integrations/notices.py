"""What happens when something runs that `invariant` does not vouch for: a warning, an error, or a report.

To *notice* a call is to pass it to the `Watch` here. The switch's watchers and the adapter for `transformers`
both do that.
"""

from __future__ import annotations

import inspect
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_LIBRARY_FOLDERS = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/"


def callers_line() -> tuple[str, int]:
    """Returns the file and line of the innermost frame outside torch and this package.

    A backward that runs on a GPU's own thread has no such frame.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("<backward>", 0)


class Report:
    """Counts the calls of each operator that an audit has noticed. It prints as a table."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._first_callers: dict[str, str] = {}  # As "file:line".
        self._lock = threading.Lock()

    def _add(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1
            if name not in self._first_callers:
                self._first_callers[name] = "{}:{}".format(*callers_line())

    @property
    def uncovered(self) -> set[str]:
        """The names of the operators that ran and that `invariant` would warn of."""
        return set(self._counts)

    def __repr__(self) -> str:
        if not self._counts:
            return "invariant vouches for every operator that ran."
        rows = [("not vouched for", "calls", "first called at")]
        rows += [(name, str(count), self._first_callers[name]) for name, count in self._counts.most_common()]
        width = max(len(name) for name, _, _ in rows)
        return "\n".join(f"{name:<{width}}  {count:>7}  {line}" for name, count, line in rows)


class NotVouchedError(RuntimeError):
    """Raised under `strict`, in place of a warning."""


class Watch:
    """Says what happens when an unsafe call is noticed. The switch keeps it up to date (switch/state.py)."""

    def __init__(self) -> None:
        self.covering = False  # Whether `invariant` is in effect.
        self.strict = False
        self.allowed: frozenset[str] = frozenset()  # The names that neither warn nor raise.
        self.reports: list[Report] = []  # One for each open audit.
        self.warned: set[str] = set()  # The names that have had their warning since `invariant` was entered.
        # `thread.is_in_noticed_call` is true while this thread runs a call that has been noticed.
        self.thread = threading.local()

    @property
    def is_on(self) -> bool:
        return self.covering or bool(self.reports)

    @property
    def are_values_unwatched(self) -> bool:
        return getattr(self.thread, "are_values_unwatched", False)

    @contextmanager
    def values_unwatched(self) -> Iterator[None]:
        """Within it, an audit does not look for padding in this thread's calls."""
        before, self.thread.are_values_unwatched = self.are_values_unwatched, True
        try:
            yield
        finally:
            self.thread.are_values_unwatched = before

    @contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Within it, this thread's operators count as part of a call that has been dealt with."""
        before, self.thread.is_in_noticed_call = getattr(self.thread, "is_in_noticed_call", False), True
        try:
            yield
        finally:
            self.thread.is_in_noticed_call = before

    def report(self, name: str) -> None:
        """Reports a call of `name` to every audit."""
        for report in self.reports:
            report._add(name)

    def notice(self, name: str, risk: str) -> None:
        """Reports a call of `name` to every audit. Under `invariant`, also warns of the `risk`, or raises."""
        self.report(name)
        if name in self.allowed:
            return
        message = f"torch_reduce_ops.invariant does not vouch for {name}: {risk}"
        if self.strict:
            raise NotVouchedError(f"{message}. To run it anyway, pass allow=[{name!r}], or leave out strict.")
        if self.covering and name not in self.warned:
            self.warned.add(name)
            warnings.warn_explicit(message, RuntimeWarning, *callers_line())


WATCH = Watch()
"""The one for this process."""
