"""Chooses the backend for a problem."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch

from .._backends import NAMES, Kernel, backend
from .._core.torch_private.eager import current_cuda_device
from .preference import parse_preference
from .rules import Operator, Problem

_failures: dict[tuple[str, str, str], str] = {}
"""Why the selector passes over a backend that seemed able to run one problem. It still gets all others."""


def _failure_key(op: Operator, name: str, problem: Problem) -> tuple[str, str, str]:
    return name, op.name, repr(problem)


def _why_not(op: Operator, name: str, problem: Problem, wanted: Sequence[str]) -> str | None:
    if name not in op.kernels:
        return f"has no kernel for {op.name}"
    reason = backend(name).why_not(problem.device) or op.why_not(name, problem)
    if reason or wanted or not _failures:
        return reason
    return _failures.get(_failure_key(op, name, problem))


def _reasons(op: Operator, names: Iterable[str], problem: Problem, wanted: Sequence[str] = ()) -> str:
    return "".join(f"\n  {name}: {_why_not(op, name, problem, wanted)}" for name in names)


def _candidates(op: Operator, problem: Problem, wanted: Sequence[str]) -> Sequence[str]:
    return wanted or (*(op.ranking(problem) if problem.device.type == "cuda" else ["cpu"]), "reference")


def _first_able(op: Operator, problem: Problem, preference: str) -> str | None:
    """The first backend of the user's preference, or else of the ranking, that can run the problem."""
    wanted = parse_preference(preference)
    able = (name for name in _candidates(op, problem, wanted) if not _why_not(op, name, problem, wanted))
    return next(able, None)


def _select(op: Operator, problem: Problem, preference: str) -> str:
    if name := _first_able(op, problem, preference):
        return name
    wanted = parse_preference(preference)
    among = f" in {preference!r}" if wanted else ""
    reasons = _reasons(op, _candidates(op, problem, wanted), problem, wanted)
    raise RuntimeError(f"no backend{among} can run this call:{reasons}")


def rejections(op: Operator, problem: Problem, preference: str, chosen: str) -> dict[str, str]:
    """Why each other backend was passed over."""
    wanted = parse_preference(preference)

    def passed_over(name: str) -> str:
        if not wanted:
            return f"can run it, but the selector ranks {chosen} higher"
        return f"comes after {chosen} in the override" if name in wanted else "is not in the override"

    return {
        name: _why_not(op, name, problem, wanted) or passed_over(name) for name in NAMES if name != chosen
    }


@cache
def _warn(message: str) -> None:
    warnings.warn(f"torch_reduce_ops: {message}", RuntimeWarning, stacklevel=2)


def _or_the_next(
    op: Operator, name: str, problem: Problem, kernel: Kernel, on_change: Callable[[], None]
) -> Kernel:
    """A JIT backend can turn out not to work only when it first runs, and by then it has written nothing."""
    launch = kernel.run

    def run(*tensors: Any) -> None:
        try:
            return launch(*tensors)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            key = _failure_key(op, name, problem)
            _failures[key] = reason = f"failed in this process ({type(error).__name__}: {error})"
            try:
                choose_kernel(op, problem, "", on_change)[1].run(*tensors)
            except BaseException:
                _failures.pop(key, None)  # So the fault was not this backend's.
                raise
        on_change()
        _warn(f"the {name} backend {reason}; the next backend takes such calls of {op.name}")

    return kernel._replace(run=run)


def choose_kernel(
    op: Operator, problem: Problem, preference: str, on_change: Callable[[], None]
) -> tuple[str, Kernel]:
    """A backend and its kernel, made to run on the problem's device. `on_change` hears if one is given up."""
    name, automatic = _select(op, problem, preference), not parse_preference(preference)
    kernel, last_resort = op.kernels[name](problem), automatic and name == "reference"
    if automatic and not last_resort:
        kernel = _or_the_next(op, name, problem, kernel, on_change)
    if problem.device.type != "cuda" or (torch.cuda.device_count() == 1 and not last_resort):
        return name, kernel
    index, launch = problem.device.index, kernel.run
    faster = sorted(set(op.ranking(problem)) & set(op.kernels)) if last_resort else []

    def run(*tensors: Any) -> None:
        if faster:
            _warn(f"CUDA tensors run on the slow `reference` backend, since:{_reasons(op, faster, problem)}")
        if current_cuda_device() == index:
            launch(*tensors)
        else:
            with torch.cuda.device(index):
                launch(*tensors)

    return name, kernel._replace(run=run)


class Selector:
    """The `Chooser` for one call. `chosen` gains each problem's backend, with that problem."""

    def __init__(self, op: Operator, preference: str, on_change: Callable[[], None]) -> None:
        self.op, self.preference, self.on_change = op, preference, on_change
        self.chosen: list[tuple[str, Problem]] = []

    def __call__(self, problem: Problem) -> Kernel:
        name, kernel = choose_kernel(self.op, problem, self.preference, self.on_change)
        self.chosen.append((name, problem))
        return kernel

    def backend_for(self, problem: Problem) -> str | None:
        return _first_able(self.op, problem, self.preference)
