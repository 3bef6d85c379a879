"""Inline PTX and control flow.

Data stays in integer registers as raw bits, and only explicit instructions touch it. So the compiler
has no float arithmetic to contract, reorder or flush. Barriers and shuffles must not be inline PTX:
the compiler would copy them into divergent branches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, scf
from cutlass.cutlass_dsl import LoopUnroll

from ..launch import SignedDivisor, signed

Value = Any
"""An Int32 or an Int64 of the DSL."""

Values = list[Value]


def constant(bits: int, wide: bool = False) -> Value:
    return Int64(signed(bits, 64)) if wide else Int32(signed(bits, 32))


def width_of(value: Value) -> int:
    return 64 if isinstance(value, Int64) else 32


def asm(code: str, results: Sequence[Any], *operands: Value, effects: bool = False) -> Values:
    """`code` names the results $0, $1, ..., and then the operands."""
    letters = {Int32: "r", Int64: "l"}
    constraints = [f"={letters[kind]}" for kind in results] + [letters[type(value)] for value in operands]
    types = [kind.mlir_type for kind in results]
    returned = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None,
        [value.ir_value() for value in operands],
        f"{{ {code} }}",
        ",".join(constraints + ["~{memory}"] * effects),
        has_side_effects=effects,
    )
    if len(results) == 1:
        return [results[0](returned)]
    return [kind(llvm.extractvalue(types[i], returned, [i])) for i, kind in enumerate(results)]


def op(instruction: str, *operands: Value, to: Any = None) -> Value:
    """One instruction. Its result is as wide as the first operand, unless `to` says otherwise."""
    names = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return asm(f"{instruction} {names};", [to or type(operands[0])], *operands)[0]


def select(condition: Boolean, chosen: Value, other: Value) -> Value:
    return type(chosen)(llvm.select(condition.ir_value(), chosen.ir_value(), other.ir_value()))


def smaller(a: Value, b: Value) -> Value:
    return op(f"min.s{width_of(a)}", a, type(a)(b))


def clamped(count: Value, most: Value) -> Value:
    """An Int64 count, brought into [0, most] as an Int32."""
    return Int32(op("max.s64", smaller(count, most), Int64(0)))


def log2(power_of_two: Value) -> Value:
    return op("bfind.u32", power_of_two)


def divide(value: Value, by: SignedDivisor) -> tuple[Value, Value]:
    quotient = op("shr.u64", op("mul.hi.u64", value, by.magic) + value, Int32(by.shift))
    return quotient, value - quotient * by.value


def when(condition: Boolean, then: Callable[[], object]) -> None:
    branch = scf.IfOp(condition.ir_value(), [])
    with ir.InsertionPoint(branch.then_block):
        then()
        scf.YieldOp([])


def either(
    condition: Boolean, then: Callable[[], Values], otherwise: Callable[[], Values], like: Values
) -> Values:
    """The values of one branch or the other, which have the types of `like`."""
    branch = scf.IfOp(condition.ir_value(), [type(value).mlir_type for value in like], has_else=True)
    for block, body in ((branch.then_block, then), (branch.else_block, otherwise)):
        with ir.InsertionPoint(block):
            scf.YieldOp([value.ir_value() for value in body()])
    return _typed(branch.results, like)


def loop(
    start: Value, stop: Value, step: Value, state: Values, body: Callable[[Value, Values], Values]
) -> Values:
    """`for i in range(start, stop, step): state = body(i, state)`. `i` has the type of `stop`."""
    index = type(stop)
    bounds = [index(bound).ir_value() for bound in (start, stop, step)]
    repeat = scf.ForOp(*bounds, [value.ir_value() for value in state])
    repeat.attributes["loop_annotation"] = LoopUnroll(count=1)
    with ir.InsertionPoint(repeat.body):
        after = body(index(repeat.induction_variable), _typed(repeat.inner_iter_args, state))
        scf.YieldOp([value.ir_value() for value in after])
    return _typed(repeat.results, state)


def _typed(raw: Any, like: Values) -> Values:
    return [type(example)(value) for example, value in zip(like, raw, strict=True)]


def joined(groups: Sequence[Values]) -> Values:
    return [value for group in groups for value in group]


def grouped(values: Values, size: int) -> list[Values]:
    return [values[i : i + size] for i in range(0, len(values), size)]
