"""The selection rule."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ._backends import NAMES, why_not
from ._preference import parse_preference
from ._problem import AddProblem, Problem, ReduceProblem

_WORTH_A_COMPILE_BYTES = 8 << 20

_failures: dict[str, str] = {}


def ranking(problem: Problem) -> tuple[str, ...]:
    """The backends to try, in order. docs/backends.md has the figures behind it."""
    if problem.device.type != "cuda":
        return ("cpu", "reference")
    if isinstance(problem, AddProblem):
        g = problem.geometry
        if g.turned and g.count * problem.dtype.itemsize >= _WORTH_A_COMPILE_BYTES:
            return ("cute", "triton", "cuda", "reference")
    elif _has_long_shifted_rows(problem):
        return ("cuda", "triton", "cute", "reference")
    return ("cuda", "cute", "triton", "reference")


def _has_long_shifted_rows(problem: ReduceProblem) -> bool:
    g = problem.geometry
    shifted = not problem.aligned(g.length, g.inner_stride, to=4)
    return g.reduce_stride == 1 and g.length > 512 and problem.element_size == 2 and shifted


@contextmanager
def giving_up(name: str, error: Exception) -> Iterator[None]:
    """The selector passes over this backend from now on, unless the call fails without it too."""
    first = name not in _failures
    _failures[name] = f"failed in this process ({type(error).__name__}: {error})"
    try:
        yield
    except BaseException:
        if first:
            _failures.pop(name, None)
        raise
    if first:
        message = f"torch_reduce_ops: the {name} backend {_failures[name]}; the selector now passes over it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _why_not(name: str, problem: Problem, wanted: tuple[str, ...]) -> str | None:
    return why_not(name, problem) or (None if wanted else _failures.get(name))


def _listed(names: Iterable[str], problem: Problem, wanted: tuple[str, ...]) -> str:
    return "".join(f"\n  {name}: {_why_not(name, problem, wanted)}" for name in names)


def select(problem: Problem, preference: str) -> str:
    """The first backend of the user's preference, or else of the ranking, that can run the problem."""
    wanted = parse_preference(preference)
    for name in wanted or ranking(problem):
        if _why_not(name, problem, wanted) is None:
            return name
    raise RuntimeError(f"no backend in {preference!r} can run this call:{_listed(wanted, problem, wanted)}")


def why_only_reference(problem: Problem) -> str:
    return _listed(sorted(set(ranking(problem)) - {"reference"}), problem, ())


def rejections(problem: Problem, preference: str, chosen: str) -> dict[str, str]:
    """Why each other backend was passed over."""
    wanted = parse_preference(preference)

    def passed_over(name: str) -> str:
        if not wanted:
            return f"can run it, but the selector ranks {chosen} higher"
        return f"comes after {chosen} in the override" if name in wanted else "is not in the override"

    return {name: _why_not(name, problem, wanted) or passed_over(name) for name in NAMES if name != chosen}
