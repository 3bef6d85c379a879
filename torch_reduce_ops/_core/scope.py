"""A setting that holds from entry to exit, as a context manager or a decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Scope:
    """`enter` applies the setting, and returns what undoes it.

    With `contextlib.contextmanager`, the setting would also end when the last reference to it went.
    """

    def __init__(self, enter: Callable[[], Callable[[], None]]) -> None:
        self._enter = enter
        self._undo: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        self._undo.append(self._enter())

    def __exit__(self, *exception: object) -> None:
        if not self._undo:
            raise RuntimeError("this context was left more often than it was entered")
        self._undo.pop()()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def inside(*args: P.args, **kwargs: P.kwargs) -> R:
            with Scope(self._enter):  # A new one, since threads may call at once.
                return function(*args, **kwargs)

        return inside
