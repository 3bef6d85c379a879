"""The context manager that `invariant`, `override_torch` and `use_backend` return."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Scope:
    """Holds a setting from entry to exit, as a context manager or as a decorator. It may be entered again.

    `enter` applies the setting, and returns the function that undoes it. `contextlib.contextmanager` would
    not do, since its setting would also end when the last reference to it went.
    """

    def __init__(self, enter: Callable[[], Callable[[], None]]) -> None:
        self._enter = enter
        self._undo_stack: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        self._undo_stack.append(self._enter())

    def __exit__(self, *exception: object) -> None:
        if not self._undo_stack:
            raise RuntimeError("this context was left more often than it was entered")
        self._undo_stack.pop()()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call_in_scope(*args: P.args, **kwargs: P.kwargs) -> R:
            # Each call gets a Scope of its own, since several threads may call at once.
            with Scope(self._enter):
                return function(*args, **kwargs)

        return call_in_scope
