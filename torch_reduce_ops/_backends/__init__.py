"""The backends, each imported on first use. None imports another."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Protocol, cast

from .._problem import AddProblem, Kernel, Problem, ReduceProblem

NAMES = ("cuda", "triton", "cute", "cpu", "reference")


class Backend(Protocol):
    """The functions of a backend's module. Only a Kernel's `run` compiles or launches anything."""

    def why_unavailable(self) -> str | None:
        """Why it can run nothing in this process."""

    def why_not(self, problem: Problem) -> str | None:
        """Why it cannot run this problem, being unavailable included."""

    def reduce(self, problem: ReduceProblem) -> Kernel: ...

    def add(self, problem: AddProblem) -> Kernel: ...


@cache
def backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def why_not(name: str, problem: Problem) -> str | None:
    return backend(name).why_not(problem)


def available_backends() -> list[str]:
    """The names of the backends that work in this process."""
    return [name for name in NAMES if backend(name).why_unavailable() is None]
