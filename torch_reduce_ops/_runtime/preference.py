"""The user's choice of backends: `REDUX_BACKEND` and `use_backend`."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from .._backends import NAMES
from .._core.scope import Scope
from .._core.torch_private.eager import get_thread_state, set_thread_state

_KEY = "torch_reduce_ops.backend"  # csrc/shortcut/ reads it too.


def current_preference() -> str:
    entered: str | None = get_thread_state(_KEY)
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
        outer = get_thread_state(_KEY)
        set_thread_state(_KEY, ",".join(parse_preference(backend)))
        return partial(set_thread_state, _KEY, outer)

    return Scope(enter)
