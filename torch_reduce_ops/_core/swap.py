"""Changes one of torch's settings or attributes for a while, and then restores it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

_INACTIVE = object()
_INHERITED = object()  # Stands for an attribute that a class has only from its base classes.


class Switchable(Protocol):
    """A change that can be made and undone, such as a `Swap`."""

    def set_active(self, is_active: bool) -> None: ...


class Swap:
    """A temporary change to a value that `read()` gets and `write(value)` sets.

    While the swap is active, the value is `change(original)`.
    """

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], Any], change: Callable[[Any], Any]
    ) -> None:
        self._read, self._write, self._change = read, write, change
        self._original: Any = _INACTIVE

    def set_active(self, is_active: bool) -> None:
        """Makes the change, or undoes it.

        It may be called twice with the same value, or be interrupted anywhere, as by Ctrl-C.
        The original is never lost.
        """
        if is_active:
            if self._original is _INACTIVE:
                self._original = self._read()
            self._write(self._change(self._original))
        elif self._original is not _INACTIVE:
            self._write(self._original)
            self._original = _INACTIVE


def wrapped_attribute(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Swap:
    """Returns a swap that replaces `owner.<name>` by `wrap(original)` while it is active.

    The attribute is a module's function, or a class's method, which may be inherited. If other code replaces
    it meanwhile, that replacement is kept. It may still call the wrapper after the swap has ended.
    """
    known: list[Any] = []  # The original, and then its wrapper.

    def read() -> Any:
        known[:] = [vars(owner).get(name, _INHERITED)]
        return known[0]

    def write(value: Any) -> None:
        if not any(vars(owner).get(name, _INHERITED) is each for each in known):
            return
        if value is not _INHERITED:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)

    def change(original: Any) -> Any:
        if len(known) == 1:
            known.append(wrap(getattr(super(owner, owner), name) if original is _INHERITED else original))
        return known[1]

    return Swap(read, write, change)
