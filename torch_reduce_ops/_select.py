"""The selection rule."""

from __future__ import annotations

from ._backends import NAMES, why_not
from ._preference import parse_preference
from ._problem import AddProblem, Problem, ReduceProblem

_WORTH_A_COMPILE_BYTES = 8 << 20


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


def select(problem: Problem, preference: str) -> str:
    """The first backend of the user's preference, or else of the ranking, that can run the problem."""
    reasons = {}
    for name in parse_preference(preference) or ranking(problem):
        reason = why_not(name, problem)
        if reason is None:
            return name
        reasons[name] = reason
    listed = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
    raise RuntimeError(f"no backend in {preference!r} can run this call:{listed}")


def rejections(problem: Problem, preference: str, chosen: str) -> dict[str, str]:
    """Why each other backend was passed over."""
    wanted = parse_preference(preference)

    def passed_over(name: str) -> str:
        if not wanted:
            return f"can run it, but the selector ranks {chosen} higher"
        return f"comes after {chosen} in the override" if name in wanted else "is not in the override"

    return {name: why_not(name, problem) or passed_over(name) for name in NAMES if name != chosen}
