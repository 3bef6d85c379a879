"""Inline PTX, and the integer arithmetic that kernels build from it.

Data stays in integer registers as raw bits, and only explicit instructions touch it. So the compiler has no
float arithmetic to contract, reorder or flush. Barriers and shuffles must not be inline PTX, because the
compiler would copy them into divergent branches.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64
from cutlass._mlir.dialects import llvm

from torch_reduce_ops._backends.gpu import Divisor

from ..launch import signed

Value = Any
"""One register: an Int32 or an Int64 of the DSL."""

Values = list[Value]

_CONSTRAINTS = {Int32: "r", Int64: "l"}


def constant(bits: int, is_64_bit: bool = False) -> Value:
    """Returns an Int32 or an Int64 register that holds the bit pattern `bits`."""
    return Int64(signed(bits, 64)) if is_64_bit else Int32(signed(bits, 32))


def width_of(value: Value) -> int:
    return 64 if isinstance(value, Int64) else 32


def asm(code: str, result_types: Sequence[Any], *operands: Value, effects: bool = False) -> Values:
    """Emits inline PTX and returns its results. In `code`, $0, $1, ... are the results, then the operands.

    Code that touches memory needs `effects`, which keeps the compiler from moving or dropping it.
    """
    constraints = [f"={_CONSTRAINTS[result_type]}" for result_type in result_types]
    constraints += [_CONSTRAINTS[type(value)] for value in operands]
    types = [result_type.mlir_type for result_type in result_types]
    returned = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None,
        [value.ir_value() for value in operands],
        f"{{ {code} }}",
        ",".join([*constraints, "~{memory}"] if effects else constraints),
        has_side_effects=effects,
    )
    if len(types) == 1:
        return [result_types[0](returned)]
    return [result_types[i](llvm.extractvalue(types[i], returned, [i])) for i in range(len(types))]


def emit(instruction: str, *operands: Value, to: Any = None) -> Value:
    """Emits one instruction and returns its result, whose type is `to`, or else that of the first operand."""
    registers = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return asm(f"{instruction} {registers};", [to or type(operands[0])], *operands)[0]


def select(condition: Boolean, if_true: Value, if_false: Value) -> Value:
    return type(if_true)(llvm.select(condition.ir_value(), if_true.ir_value(), if_false.ir_value()))


def minimum(a: Value, b: Value) -> Value:
    return emit(f"min.s{width_of(a)}", a, type(a)(b))


def clamp(count: Value, most: Value) -> Value:
    """Returns the Int64 `count`, clamped to the range from 0 to `most`, as an Int32."""
    return Int32(emit("max.s64", minimum(count, most), Int64(0)))


def log2(value: Value) -> Value:
    """Returns the position of the highest set bit of an Int32, which must be positive."""
    return emit("bfind.u32", value)


def divide(value: Value, by: Divisor) -> tuple[Value, Value]:
    """Returns the quotient and the remainder of an Int64 that is not negative."""
    quotient = emit("shr.u64", emit("mul.hi.u64", value, by.magic) + value, Int32(by.shift))
    return quotient, value - quotient * by.value
