"""The selection rule."""

from __future__ import annotations

from ._backends import NAMES, why_not
from ._preference import parse_preference
from ._problem import Problem


def ranking(problem: Problem) -> tuple[str, ...]:
    """The backends to try, in order."""
    if problem.device.type != "cuda":
        return ("cpu", "reference")
    return ("cuda", "triton", "cute", "reference")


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
