"""What an audit found."""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from pathlib import Path

import torch

_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"


def callers_line() -> tuple[str, int]:
    """The innermost outside torch and this package. A backward on a GPU's own thread has none."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("<backward>", 0)


class Report:
    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._lines: dict[str, tuple[str, int]] = {}
        self._lock = threading.Lock()

    def _add(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1
            if name not in self._lines:
                self._lines[name] = callers_line()

    @property
    def uncovered(self) -> set[str]:
        """The names of the operators that ran and that `invariant` does not vouch for."""
        return set(self._counts)

    def __repr__(self) -> str:
        if not self._counts:
            return "invariant vouches for every operator that ran."
        rows = [
            (name, str(count), "{}:{}".format(*self._lines[name]))
            for name, count in self._counts.most_common()
        ]
        rows.insert(0, ("not vouched for", "calls", "first called at"))
        width = max(len(name) for name, _, _ in rows)
        return "\n".join(f"{name:<{width}}  {count:>7}  {line}" for name, count, line in rows)
