"""Chooses the backend, such as `cuda`, `triton` or `cpu`, for each problem of a call.

A *problem* describes work that needs a kernel, such as "reduce these rows", and holds no tensor. A call may
have several. The chosen backend turns each into a *program*, which is a list of launches. `reference` is
written in plain torch operators, and is the slow last resort.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._backends import NAMES, backend
from .._core.program import Program
from .preference import parse_preference
from .rules import DEFAULT_RANKING, Operator

_failures: dict[tuple[str, str, str], str | None] = {}
"""Why a backend failed on a problem that it had accepted, by the backend, the operator and the problem."""


class Choice(NamedTuple):
    backend: str
    problem: Any  # None for a call that needs no kernel, such as one on empty tensors.


class Selector:
    """Chooses the backends for one call, and records its choices.

    A problem goes to the first backend that can run it: of the user's preference if there is one, and
    otherwise of the operator's ranking followed by `reference`.
    """

    def __init__(self, op: Operator[Any], device: torch.device, preference: str) -> None:
        self.op, self.device, self.preference = op, device, preference
        self.preferred = parse_preference(preference)
        self.choices: list[Choice] = []

    def backend_for(self, problem: Any) -> str | None:
        """Returns the backend that would be chosen, or None if none can run the problem."""
        return next((name for name in self._candidates(problem) if not self._why_not(name, problem)), None)

    def choose(self, problem: Any) -> str:
        """Records and returns the problem's backend. If there is none, the error gives each one's reason."""
        name = self.backend_for(problem)
        if name is None:
            among = f" in {self.preference!r}" if self.preferred else ""
            reasons = self._reasons(self._candidates(problem), problem)
            raise RuntimeError(f"no backend{among} can run this call:{reasons}")
        self.choices.append(Choice(name, problem))
        return name

    def program_for(self, problem: Any) -> Program:
        return self.op.kernels[self.choose(problem)](problem)

    def rejections(self) -> dict[str, str]:
        """Returns why each other backend was passed over for the call's first problem."""
        chosen, problem = self.choices[0]

        def why_ranked_lower(name: str) -> str:
            if not self.preferred:
                return f"can run it, but the selector ranks {chosen} higher"
            if name in self.preferred:
                return f"comes after {chosen} in the override"
            return "is not in the override"

        return {
            name: self._why_not(name, problem) or why_ranked_lower(name) for name in NAMES if name != chosen
        }

    def slow_backend_warning(self) -> str | None:
        """Returns a warning if a GPU call was left to `reference`, although the operator has GPU kernels."""
        name, problem = self.choices[0]
        if name != "reference" or self.preferred or self.device.type != "cuda" or problem is None:
            return None
        faster = sorted(set(self.op.ranking(problem)) & set(self.op.kernels))
        if not faster:
            return None
        return f"CUDA tensors run on the slow `reference` backend, since:{self._reasons(faster, problem)}"

    def replaceable_choices(self) -> list[Choice]:
        """Returns the choices that another backend may take over if the call fails to run.

        There are none if the user has named backends, and nothing comes after `reference`.
        """
        if self.preferred:
            return []
        return [
            choice for choice in self.choices if choice.backend != "reference" and choice.problem is not None
        ]

    def set_failure(self, reason: str | None) -> None:
        """Records why the replaceable choices failed, so that later calls avoid them. None clears that."""
        for choice in self.replaceable_choices():
            _failures[self._failure_key(*choice)] = reason

    def _candidates(self, problem: Any) -> Sequence[str]:
        if self.preferred:
            return self.preferred
        if self.device.type != "cuda":
            return "cpu", "reference"
        return *(DEFAULT_RANKING if problem is None else self.op.ranking(problem)), "reference"

    def _failure_key(self, name: str, problem: Any) -> tuple[str, str, str]:
        return name, self.op.name, repr(problem)

    def _why_not(self, name: str, problem: Any) -> str | None:
        if name not in self.op.kernels:
            return f"has no kernel for {self.op.name.lstrip('_')}"
        reason = backend(name).why_not(self.device)
        if not reason and problem is not None:
            reason = self.op.why_not(name, problem)
        if not reason and _failures and not self.preferred:
            reason = _failures.get(self._failure_key(name, problem))
        return reason

    def _reasons(self, names: Iterable[str], problem: Any) -> str:
        return "".join(f"\n  {name}: {self._why_not(name, problem)}" for name in names)
