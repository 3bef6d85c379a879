"""Changes one of torch's settings or attributes for a while."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

_INHERITED = object()


class Swap:
    """While it is held, the value that `read` finds is replaced by `change` of it.

    `hold` may be interrupted anywhere, as by Ctrl-C, and called again: the original value is not lost.
    """

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], Any], change: Callable[[Any], Any]
    ) -> None:
        self._read, self._write, self._change = read, write, change
        self._original: tuple[Any, ...] = ()

    def hold(self, is_held: bool) -> None:
        if is_held:
            self._original = self._original or (self._read(),)
            self._write(self._change(self._original[0]))
        elif self._original:
            self._write(self._original[0])
            self._original = ()


def wrapped_attribute(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Swap:
    """Replaces a module's function or a class's method, which may be inherited, by `wrap` of it."""

    def write(value: Any) -> None:
        if value is not _INHERITED:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)

    def change(own: Any) -> Any:
        return wrap(getattr(super(owner, owner), name) if own is _INHERITED else own)

    return Swap(partial(vars(owner).get, name, _INHERITED), write, change)
