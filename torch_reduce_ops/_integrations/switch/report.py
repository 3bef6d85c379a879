"""The report that `audit` yields: which operators ran that `invariant` would warn of, and from where."""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from pathlib import Path

import torch

_LIBRARY_FOLDERS = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"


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
