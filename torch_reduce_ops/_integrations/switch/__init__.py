"""The switch: `invariant`, `audit` and `override_torch`, which change the kernels of torch's own operators.

They work through two sorts of kernel. A *cover* fixes an operator's bits, usually by computing it from ours
(`_runtime/covers.py`). A *watcher* reports the calls whose bits nothing has fixed. `override_torch` uses a
few of the covers, `audit` uses the watchers, and `invariant` uses everything.

    state.py               which of the three are entered, and what that puts in effect
    dispatcher.py          how kernels get into torch's dispatcher, and out again
    cover_kernels.py       makes dispatcher kernels of the covers
    covers/                the covers that belong to no folder of `_operators/`
    watch.py, table.py     the watchers, and which operators need one
    data_watchers.py       the watchers that read tensors, for `audit` alone
    outside_dispatcher.py  reports of the code that no watcher can see
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from torch_reduce_ops._core.scope import Scope

from ..notices import Report
from .dispatcher import Layer
from .state import Request, enter, is_covering, set_request

_ALL_LAYERS = Layer.INVARIANT_COVERS | Layer.WATCHERS | Layer.OVERRIDE_COVERS


def _check_bool(function: str, name: str, value: object) -> None:
    if not isinstance(value, bool):
        hint = f" As a decorator it needs parentheses: @{function}()" if callable(value) else ""
        raise TypeError(f"{function}: {name} must be a bool, but got {value!r}.{hint}")


def _request(function: str, strict: bool, allow: Iterable[str]) -> Request:
    """Checks the arguments of `invariant` or `set_invariant`."""
    _check_bool(function, "strict", strict)
    names = [None] if isinstance(allow, str) or not isinstance(allow, Iterable) else list(allow)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{function}: allow must be a list of names, as in ['aten::logcumsumexp'], but got {allow!r}"
        )
    return Request(_ALL_LAYERS, strict, frozenset(map(str, names)))


def invariant(strict: bool = False, allow: Iterable[str] = ()) -> Scope:
    """Sends torch's operators with a sum inside to ours, so that a model's bits do not depend on its batch.

    It holds for the whole process, and nests. Run the backward inside it too.

    Args:
        strict: What happens when an operator runs whose bits may still depend on the batch, such as an
            FFT. If False, it warns once. If True, it raises a RuntimeError. The latest entry decides.
        allow: The names that neither warn nor raise, as a warning or an audit gives them. An example is
            "aten::_fft_r2c".

    Returns:
        A context manager, which is also a decorator.

    Example:
        >>> layer, x = torch.nn.Linear(300, 10), torch.randn(9, 300)
        >>> with redux.invariant(strict=True):
        ...     torch.equal(layer(x[:1]), layer(x)[:1])
        True
    """
    return Scope(partial(enter, _request("invariant", strict, allow)))


def set_invariant(enabled: bool, strict: bool = False, allow: Iterable[str] = ()) -> None:
    """Turns `invariant` on until it is turned off again.

    Args:
        enabled: Whether to turn it on. Turning it off does not end a `with invariant()` that is open.
        strict: As for `invariant`.
        allow: As for `invariant`.

    Example:
        >>> redux.set_invariant(True)
        >>> redux.is_invariant()
        True
        >>> redux.set_invariant(False)
    """
    request = _request("set_invariant", strict, allow)
    _check_bool("set_invariant", "enabled", enabled)
    set_request(set_invariant, request if enabled else None)


def is_invariant() -> bool:
    """Tells whether `invariant` is in effect.

    Returns:
        True while any thread is inside `invariant`, or `set_invariant` has turned it on.

    Example:
        >>> with redux.invariant():
        ...     redux.is_invariant()
        True
    """
    return is_covering()


@contextmanager
def audit() -> Iterator[Report]:
    """Finds the operators that a program runs and that `invariant` would warn of. It changes no result.

    It may wait for the device, so it also reports two risks that depend on the data: a softmax over left
    padding, and an attention mask with gaps.

    Returns:
        A context manager that yields a report. Its `uncovered` is the set of those operators' names. It
        prints as a table, with counts and the line that first called each.

    Example:
        >>> with redux.audit() as report:
        ...     _ = torch.ones(3).logcumsumexp(0).sum()
        >>> report.uncovered
        {'aten::logcumsumexp'}
    """
    with reporting(Layer.WATCHERS | Layer.DATA_WATCHERS) as report:
        yield report


@contextmanager
def reporting(layers: Layer = Layer.WATCHERS) -> Iterator[Report]:
    """Yields a report of what these layers notice. By default that is exactly what `invariant` warns of."""
    report = Report()
    with Scope(partial(enter, Request(layers, report=report))):
        yield report


def override_torch(*mistaken: None) -> Scope:
    """Sends torch's `sum`, `mean`, `nansum`, `prod` and `linalg.vector_norm` of floats to these operators.

    It takes no arguments, and holds for the whole process, from the first entry to the last exit. `invariant`
    also reaches the operators that sum inside their own kernels, such as matrix products and softmax.

    Returns:
        A context manager, which is also a decorator.

    Example:
        >>> x = torch.randn(16, 30000)
        >>> with redux.override_torch():
        ...     torch.equal(x.mean(-1), redux.mean(x, -1))
        True
    """
    if mistaken:
        raise TypeError(
            f"override_torch takes no arguments, but got {mistaken[0]!r}. "
            "As a decorator it needs parentheses: @override_torch()"
        )
    return Scope(partial(enter, Request(Layer.OVERRIDE_COVERS)))


override_torch.__signature__ = inspect.Signature()  # type: ignore[attr-defined]
