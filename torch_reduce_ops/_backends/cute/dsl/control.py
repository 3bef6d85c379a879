"""Branches and loops that run on the GPU, as opposed to Python's own, which run while a kernel is traced.

A branch or a loop can carry only a flat list of registers in and out. `joined` flattens a list of lists, and
`grouped` undoes that: `grouped([a, b, c, d], 2)` is `[[a, b], [c, d]]`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf
from cutlass.cutlass_dsl import LoopUnroll

from .ptx import Value, Values


def joined(groups: Sequence[Values]) -> Values:
    return [value for group in groups for value in group]


def grouped(values: Values, size: int) -> list[Values]:
    return [values[i : i + size] for i in range(0, len(values), size)]


def _typed(mlir_values: Any, like: Values) -> Values:
    """Wraps raw MLIR values in the DSL's types, taking each type from the same position of `like`."""
    return [type(example)(value) for example, value in zip(like, mlir_values, strict=True)]


def if_then(condition: Boolean, then: Callable[[], object]) -> None:
    branch = scf.IfOp(condition.ir_value(), [])
    with ir.InsertionPoint(branch.then_block):
        then()
        scf.YieldOp([])


def if_else(
    condition: Boolean, then: Callable[[], Values], otherwise: Callable[[], Values], like: Values
) -> Values:
    """Returns the values of the branch that is taken. Both branches return the types of `like`."""
    branch = scf.IfOp(condition.ir_value(), [type(value).mlir_type for value in like], has_else=True)
    for block, body in ((branch.then_block, then), (branch.else_block, otherwise)):
        with ir.InsertionPoint(block):
            scf.YieldOp([value.ir_value() for value in body()])
    return _typed(branch.results, like)


def loop(
    start: Value, stop: Value, step: Value, state: Values, body: Callable[[Value, Values], Values]
) -> Values:
    """Runs `for i in range(start, stop, step): state = body(i, state)`, and returns the last state.

    `i` has the type of `stop`. The loop is not unrolled.
    """
    index_type = type(stop)
    bounds = [index_type(bound).ir_value() for bound in (start, stop, step)]
    for_op = scf.ForOp(*bounds, [value.ir_value() for value in state])
    for_op.attributes["loop_annotation"] = LoopUnroll(count=1)
    with ir.InsertionPoint(for_op.body):
        next_state = body(index_type(for_op.induction_variable), _typed(for_op.inner_iter_args, state))
        scf.YieldOp([value.ir_value() for value in next_state])
    return _typed(for_op.results, state)
