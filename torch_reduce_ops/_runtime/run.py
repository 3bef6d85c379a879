"""Runs a call on real tensors. This is every operator's Python kernel, for every device."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._core.operand import Operand
from . import cpp_runtime
from .execute import execute, run_steps
from .memory import check_memory
from .plans import Plan, find_plan, make_plan
from .rules import Operator, as_returned


@cache
def _warn_once(message: str) -> None:
    warnings.warn(f"torch_reduce_ops: {message}", RuntimeWarning, stacklevel=2)


def allocate(result: Operand) -> Tensor:
    return torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device=result.device)


def _compile(plan: Plan) -> None:
    """Compiles a plan's Triton kernels side by side. Each launch would otherwise compile its own in turn."""
    if any(choice.backend == "triton" for choice in plan.selector.choices):
        from .._backends.triton.launch import compile_side_by_side  # This imports Triton.

        compile_side_by_side([step.action for step in plan.program.steps], plan.selector.device)


def _retry(plan: Plan, error: Exception, arguments: Sequence[Any], out: Tensor | None) -> Any:
    """Runs a call again without the backend that has failed, which then gets no more such calls."""
    op, failed = plan.selector.op, plan.selector.replaceable_choices()[0].backend
    reason = f"failed in this process ({type(error).__name__}: {error})"
    try:
        plan.selector.set_failure(reason)
        make_plan.cache_clear()
        returned = run(op, *arguments, out=out)
    except BaseException:  # The next backend failed too, so the fault was not with the first.
        plan.selector.set_failure(None)
        make_plan.cache_clear()
        raise
    _warn_once(f"the {failed} backend {reason}; the next backend takes such calls of {op.name}")
    return returned


def run(op: Operator[Any], *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    """Takes the arguments as torch's dispatcher passes them, and returns what the schema says."""
    arguments = op.complete_arguments(args, kwargs)
    plan = find_plan(op, arguments, out)
    buffers = {name: arguments[position] for name, position in op.input_positions.items()}
    check_memory(op, plan, buffers, out)
    run_steps(plan.program.checks, buffers)
    if out is not None and not out.is_inference():
        torch.autograd.graph.increment_version(out)
    results = [allocate(result) for result in plan.results] if out is None else [out]
    buffers.update(zip(op.result_names, results, strict=True))
    try:
        if not plan.cpp_handles:
            _compile(plan)
        execute(plan.python_program, plan.selector.device, buffers)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        # A backend that compiles on first use may turn out not to work only now, before it has written.
        if not plan.selector.replaceable_choices():
            raise
        return _retry(plan, error, arguments, out)
    if not plan.cpp_handles:
        if warning := plan.selector.slow_backend_warning():
            _warn_once(warning)
        plan.cpp_handles.append(cpp_runtime.hand_over(op, plan))
    return as_returned(results) if out is None else None
