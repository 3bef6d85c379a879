"""The user's choice of backends: `REDUX_BACKEND` and `use_backend`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

import torch

from .._backends import NAMES
from .._core.scope import Scope
from . import cpp_runtime


class _Entered(threading.local):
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
    return current_preference().strip().lower() not in ("", "auto")


def parse_preference(text: str) -> tuple[str, ...]:
    """The names in order, or none if the selector is to decide."""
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
    """Runs this thread's calls, and any backward started inside, on the named backend.

    `backend` is a name, a comma-separated order of preference, or "auto". It wins over
    `REDUX_BACKEND`. A call that no listed backend can run raises; it never falls back.
    """
    if not isinstance(backend, str):
        raise TypeError(f"use_backend: backend must be a string such as 'triton,cpu', but got {backend!r}")

    def enter() -> Callable[[], None]:
        outer, was_multithreaded = _entered.preference, torch.autograd.is_multithreading_enabled()
        _set_entered(",".join(parse_preference(backend)))
        # A backward would otherwise run on a thread of the GPU's own, which has entered nothing.
        torch.autograd.set_multithreading_enabled(False)

        def leave() -> None:
            torch.autograd.set_multithreading_enabled(was_multithreaded)
            _set_entered(outer)

        return leave

    return Scope(enter)
