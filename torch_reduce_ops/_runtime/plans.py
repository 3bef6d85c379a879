"""Turns a call into a plan: its program, and all else that can be worked out before the call's data is known.

A plan depends only on the call's options, the user's preference of backends, and the layouts of its tensors.
So the latest plans are cached, and a call like an earlier one only allocates its results and runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from torch import Tensor

from .._core.geometry import VECTOR_BYTES
from .._core.operand import Operand, check_out
from .._core.overlap import overlaps_itself
from .._core.program import Program, ProgramBuilder
from .planner import Planner
from .preference import current_preference
from .rules import OPERATORS, Operator
from .selector import Selector

PLANS_KEPT = 2048

# More than any GPU holds, and few enough that no launch has 2^31 blocks.
_MOST_ELEMENTS_ON_A_GPU = 1 << 38


@dataclass
class Plan:
    call: Any  # The operator's call, with an Operand for each tensor.
    results: Sequence[Operand]
    takes_out: bool  # Whether the one result is the caller's `out`, and need not be allocated.
    program: Program
    # The copy of `program` that Python runs. Where a step takes one of the call's tensors unchanged, this
    # copy gives that tensor's name instead of a view of it, which saves making the view on every call.
    python_program: Program
    selector: Selector
    span_bytes: dict[str, int]  # For each of the caller's tensors, how much of its storage the program uses.
    # Empty until the plan has run. The C++ runtime repeats the call for as long as these objects live.
    cpp_handles: list[object] = field(default_factory=list)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """Returns the first fields of the tensor's Operand, as a plain tuple, which is quicker to make."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % VECTOR_BYTES


def _check_out_layout(op: str, out: Operand, result: Operand) -> None:
    check_out(op, out, result)
    if overlaps_itself(out.shape, out.strides):
        raise RuntimeError(
            f"redux::{op}: out overlaps itself: more than one element of the written-to tensor "
            "refers to a single memory location"
        )


@lru_cache(maxsize=PLANS_KEPT)
def make_plan(
    op: Operator[Any], preference: str, out_layout: tuple[Any, ...] | None, *arguments: Any
) -> Plan:
    """Checks and plans a call. `arguments` are in the schema's order, with a `_layout` for each tensor."""
    call = op.bind(*arguments)
    passed = {name: Operand(*layout)._replace(buffer=name) for name, layout in op.tensors(call).items()}
    call = call._replace(**passed)
    results = op.results(call)
    if out_layout is not None:
        out = passed["out"] = Operand(*out_layout)
        _check_out_layout(op.name, out, results[0])
        results = [out]
    results = [result._replace(buffer=name) for name, result in zip(op.result_names, results, strict=True)]

    operands = [*passed.values(), *results]
    device, elements = operands[-1].device, max(math.prod(operand.shape) for operand in operands)
    if device.type == "cuda" and elements > _MOST_ELEMENTS_ON_A_GPU:
        raise RuntimeError(f"a call on a GPU may cover at most 2^38 elements, but this one has {elements}")

    selector = Selector(op, device, preference)
    planner = Planner(selector)
    op.plan(call, results, planner)
    if not selector.choices:
        selector.choose(None)  # No kernel will run, but the user's preference is checked as for any call.
    span_bytes = {name: operand.span_bytes for name, operand in passed.items()}
    program = planner.finish()
    python_program = program.with_names_for(operands)
    return Plan(call, results, out_layout is not None, program, python_program, selector, span_bytes)


def find_plan(op: Operator[Any], arguments: Sequence[Any], out: Tensor | None = None) -> Plan:
    """Returns the plan for real tensors. `arguments` has all of the schema's arguments, in order."""
    key = list(arguments)
    for position, argument in enumerate(arguments):
        if type(argument) is list:
            key[position] = tuple(argument)
        elif isinstance(argument, Tensor):
            key[position] = _layout(argument)
    return make_plan(op, current_preference(), None if out is None else _layout(out), *key)


def include_call(builder: ProgramBuilder, backend: str, name: str, *arguments: Any, out: Operand) -> None:
    """Adds the steps of `redux.<name>(*arguments, out=out)` on one backend to another operator's program.

    The tensors are Operands of that program, and a list of ints is given as a tuple.
    """

    def layout(operand: Operand) -> Operand:
        return operand._replace(buffer="", offset_bytes=0)

    op = OPERATORS[name]
    key = [layout(argument) if isinstance(argument, Operand) else argument for argument in arguments]
    plan = make_plan(op, backend, layout(out), *key)
    builder.include(plan.program, **op.tensors(op.bind(*arguments)), out=out)
