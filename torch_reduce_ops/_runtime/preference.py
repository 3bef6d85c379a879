"""The user's preference of backends, from the variable `REDUX_BACKEND` or from `use_backend`.

A preference is a string of backends' names, in order and separated by commas. An empty one, or "auto", leaves
the choice to the selector (selector.py), which takes the fastest backend that can run the call.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

import torch

from .._backends import NAMES
from .._core.scope import Scope
from . import cpp_runtime


class _Entered(threading.local):
    """What this thread has entered with `use_backend`, if anything."""

    preference: str | None = None


_entered = _Entered()


def _set_entered(preference: str | None) -> None:
    _entered.preference = preference
    if not isinstance(library := cpp_runtime.load(), str):
        library.set_preference(preference)


def current_preference() -> str:
    entered = _entered.preference
    return os.environ.get("REDUX_BACKEND", "") if entered is None else entered


def names_a_backend() -> bool:
    """Whether the user has asked for particular backends."""
    return current_preference().strip().lower() not in ("", "auto")


def parse_preference(text: str) -> tuple[str, ...]:
    """Returns the names in order, or none if the selector is to decide."""
    names = tuple(filter(None, "".join(text.lower().split()).split(",")))
    if names == ("auto",):
        return ()
    for name in names:
        if name not in NAMES:
            raise ValueError(
                f"unknown backend {name!r} in {text!r}: list any of {', '.join(NAMES)}, or say auto"
            )
    return names


def use_backend(backend: str) -> Scope:
    """Runs this thread's calls on the named backend, and also any backward that is started inside.

    It wins over the variable `REDUX_BACKEND`. A call that no listed backend can run raises an error, and
    never falls back to another.

    Args:
        backend: A backend's name, several names in order of preference such as `"triton,cpu"`, or `"auto"`.

    Returns:
        A context manager, which also works as a decorator.

    Example:
        >>> with redux.use_backend("reference"):
        ...     redux.sum(torch.ones(3))
        tensor(3.)
    """
    if not isinstance(backend, str):
        raise TypeError(f"use_backend: backend must be a string such as 'triton,cpu', but got {backend!r}")

    def enter() -> Callable[[], None]:
        outer, was_multithreaded = _entered.preference, torch.autograd.is_multithreading_enabled()
        _set_entered(",".join(parse_preference(backend)))
        # A backward would otherwise run on autograd's worker thread for the GPU, which has no preference.
        torch.autograd.set_multithreading_enabled(False)

        def leave() -> None:
            torch.autograd.set_multithreading_enabled(was_multithreaded)
            _set_entered(outer)

        return leave

    return Scope(enter)
