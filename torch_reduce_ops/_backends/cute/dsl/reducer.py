"""Emits the PTX of a recipe, which describes a reduction in three steps (`_core/recipe.py`).

The steps are to *lift* an element to an accumulator (by squaring it, for example), to *combine* two
accumulators, and to *finish* the total (by taking its root). A recipe is *ordered* if its bits depend on the
order of combining, as a float sum's do. It must then follow the fixed order (docs/order.md): a binary tree
within each chunk of 8192 elements, and then the chunks from left to right.

An accumulator is a list of registers: its value, followed by an Int64 index for argmax and argmin.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import TypeVar

import torch
from cutlass import Int32, Int64, cute

from torch_reduce_ops._backends.gpu import accumulator_bytes
from torch_reduce_ops._core.geometry import VECTOR_BYTES
from torch_reduce_ops._core.recipe import Combine, Finish, Lift, Recipe

from .control import grouped, joined, loop
from .memory import load, load_if, store, store_if
from .ptx import Value, Values, asm, constant, emit, log2, width_of

T = TypeVar("T")

_BITWISE = {Combine.OR: "or", Combine.AND: "and", Combine.XOR: "xor"}
_FLOAT_FORMATS = {torch.float16: "<e", torch.float32: "<f", torch.float64: "<d"}
_HALF_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}


def _bits_of(number: float, dtype: torch.dtype) -> int:
    if dtype == torch.bfloat16:
        return _bits_of(number, torch.float32) >> 16
    if dtype.is_floating_point:
        return int.from_bytes(struct.pack(_FLOAT_FORMATS[dtype], number), "little")
    return int(number) % (1 << 8 * dtype.itemsize)


def tree(values: list[T], combine: Callable[[T, T], T]) -> T:
    """Combines `values`, whose count is a power of two, as a binary tree: `(a + b) + (c + d)`."""
    while len(values) > 1:
        values = [combine(a, b) for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def _shuffle_xor(value: Value, lane_mask: Value) -> Value:
    if isinstance(value, Int32):
        return Int32(cute.arch.shuffle_sync_bfly(value, lane_mask))
    halves = asm("mov.b64 {$0, $1}, $2;", [Int32, Int32], value)
    return asm("mov.b64 $0, {$1, $2};", [Int64], *(_shuffle_xor(half, lane_mask) for half in halves))[0]


class Reducer:
    """Emits the instructions of one recipe. Its inputs are words: registers of packed elements."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.ordered = recipe, recipe.ordered
        self.element_bytes = recipe.element.itemsize
        self.per_vector = VECTOR_BYTES // self.element_bytes
        self.acc_bytes = accumulator_bytes(recipe)
        self._is_float = recipe.accumulator.is_floating_point
        self._acc_bits = 8 * recipe.accumulator.itemsize
        self._type = f"{'f' if self._is_float else 's'}{self._acc_bits}"  # The accumulator's, in PTX.
        self._greatest = recipe.combine in (Combine.MAX, Combine.ARGMAX)
        # Bitwise recipes, and `any` of integers, can combine whole words before taking them apart.
        is_integer_or = recipe.combine is Combine.OR and not recipe.element.is_floating_point
        self._combines_words = recipe.combine in _BITWISE and (recipe.lift is Lift.SAME or is_integer_or)

        element = _bits_of(recipe.identity, recipe.element)
        repeated = sum(element << shift for shift in range(0, 64, 8 * self.element_bytes))
        self.padding = constant(repeated, self.element_bytes == 8)  # A word that changes no result.
        value = constant(_bits_of(recipe.identity, recipe.accumulator), self._acc_bits == 64)
        self.identity = [value, Int64(2**63 - 1)] if recipe.indexed else [value]

    def _extract(self, word: Value, position: int) -> Value:
        """Returns one element of a word, widened to a whole register."""
        dtype, bits = self.recipe.element, 8 * self.element_bytes
        if bits >= 32:
            return word
        if dtype == torch.bfloat16:
            code = "and.b32 $0, $1, 0xffff0000;" if position else "shl.b32 $0, $1, 16;"
        elif dtype == torch.float16:
            code = f".reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{position};"
        else:
            code = f"bfe.{'s' if dtype.is_signed else 'u'}32 $0, $1, {position * bits}, {bits};"
        return asm(code, [Int32], word)[0]

    def _elements(self, words: Values, count: int) -> Values:
        per_word = max(1, 4 // self.element_bytes)
        return [self._extract(words[i // per_word], i % per_word) for i in range(count)]

    def _lift(self, value: Value) -> Value:
        """Lifts an element. A float gets the accumulator's width, and an integer keeps its own."""
        lift, bits = self.recipe.lift, width_of(value)
        if lift is Lift.NONZERO:
            shift = int(self.recipe.element.is_floating_point)  # This drops the sign of -0.0.
            code = f".reg .pred p; .reg .b{bits} t; shl.b{bits} t, $1, {shift}; setp.ne.b{bits} p, t, 0; "
            return asm(code + "selp.b32 $0, 1, 0, p;", [Int32], value)[0]
        if self._is_float and bits < self._acc_bits:
            value = emit("cvt.f64.f32", value, to=Int64)
        if lift is Lift.DROP_NAN:
            code = f".reg .pred p; setp.num.{self._type} p, $1, $1; selp.b{self._acc_bits} $0, $1, 0, p;"
            return asm(code, [type(value)], value)[0]
        if lift is Lift.SQUARE:
            return emit(f"mul.rn.{self._type}", value, value)
        return emit(f"abs.{self._type}", value) if lift is Lift.ABS else value

    def _combine_values(self, a: Value, b: Value) -> Value:
        combine, bits = self.recipe.combine, width_of(a)
        if combine in _BITWISE:
            return emit(f"{_BITWISE[combine]}.b{bits}", a, b)
        if combine is Combine.ADD:
            return emit(f"add.rn.f{bits}" if self._is_float else f"add.s{bits}", a, b)
        if combine is Combine.MULTIPLY:
            return emit(f"mul.rn.f{bits}" if self._is_float else f"mul.lo.s{bits}", a, b)
        name = "max" if self._greatest else "min"
        if self._type != "f64":
            return emit(f"{name}.NaN.f32" if self._is_float else f"{name}.{self._type}", a, b)
        # float64 has no instruction that keeps NaN. Equal values can differ only as the two zeros.
        code = (
            f".reg .pred p; .reg .b64 t; {name}.f64 t, $1, $2; setp.eq.f64 p, $1, $2; "
            f"@p {'and' if self._greatest else 'or'}.b64 t, $1, $2; "
            "setp.nan.f64 p, $1, $2; selp.b64 $0, 0x7ff8000000000000, t, p;"
        )
        return asm(code, [Int64], a, b)[0]

    def _beats(self, predicate: str, a: str, b: str) -> str:
        """Returns PTX that sets the predicate if `a` is strictly better than `b`. A NaN beats any number."""
        better = "gt" if self._greatest else "lt"
        if not self._is_float:
            return f"setp.{better}.{self._type} {predicate}, {a}, {b}; "
        return (
            f"setp.num.{self._type} {predicate}, {b}, {b}; "
            f"setp.{better}u.and.{self._type} {predicate}, {a}, {b}, {predicate}; "
        )

    def combine(self, a: Values, b: Values) -> Values:
        """Combines two accumulators. Of two equal extremes, the one with the lower index wins."""
        if not self.recipe.indexed:
            return [self._combine_values(a[0], b[0])]
        code = (  # `a` is $2 and $3, and `b` is $4 and $5.
            f".reg .pred p, q; {self._beats('p', '$4', '$2')}{self._beats('q', '$2', '$4')}"
            "setp.lt.and.s64 q, $5, $3, !q; or.pred p, p, q; "
            f"selp.b{self._acc_bits} $0, $4, $2, p; selp.b64 $1, $5, $3, p;"
        )
        return asm(code, [type(a[0]), Int64], *a, *b)

    def _reduce(self, elements: Values, first: Value, step: Value) -> Values:
        """Returns the accumulator of elements whose indices in the row are `first`, `first + step`, ..."""
        if self.recipe.indexed:
            # This goes from left to right, so that no 64-bit index needs to be compared or moved.
            best, position = elements[0], Int32(0)
            for i, value in enumerate(elements[1:], 1):
                code = f".reg .pred p; {self._beats('p', '$4', '$2')}"
                code += f"selp.b{self._acc_bits} $0, $4, $2, p; selp.b32 $1, {i}, $3, p;"
                best, position = asm(code, [type(best), Int32], best, position, value)
            return [best, first + Int64(position * step)]
        values, acc_type = [self._lift(element) for element in elements], type(self.identity[0])
        # A thread's few one- or two-byte integers cannot overflow a 32-bit sum, so only their total is
        # widened.
        if not (self.recipe.combine is Combine.ADD and self.element_bytes <= 2):
            values = [value if isinstance(value, acc_type) else acc_type(value) for value in values]
        return [acc_type(tree(values, self._combine_values))]

    def along_row(self, loads: list[Values], count: int, first: Value) -> Values:
        """Returns one accumulator for consecutive loads of `count` elements each.

        `first` is the index in the row of the first element. The number of elements must be a power of two.
        """
        if self._combines_words:
            count, loads = count // len(loads[0]), [[tree(joined(loads), self._combine_values)]]
        return self._reduce(joined([self._elements(words, count) for words in loads]), first, 1)

    def down_columns(self, loads: list[Values], count: int, first: Value, step: Value) -> list[Values]:
        """Returns one accumulator for each of `count` columns, given loads that each cross all of them.

        Load i holds the element at index `first + i * step` of every column. The number of loads must be a
        power of two.
        """
        if self._combines_words:
            loads = [[tree(list(words), self._combine_values) for words in zip(*loads, strict=True)]]
        elements = [self._elements(words, count) for words in loads]
        return [self._reduce(list(column), first, step) for column in zip(*elements, strict=True)]

    def across_lanes(self, accs: list[Values], lanes: Value) -> list[Values]:
        """Reduces each accumulator over aligned groups of `lanes` lanes. Every lane gets its group's total.

        `lanes` is a power of two up to 32. The shuffle distance ascends (1, 2, 4, ...), so neighbours are
        combined first, as the fixed order demands.
        """

        def combine_level(level: Value, state: Values) -> Values:
            distance = Int32(1) << level
            own = grouped(state, len(self.identity))
            partners = [[_shuffle_xor(value, distance) for value in acc] for acc in own]
            return joined([self.combine(a, b) for a, b in zip(own, partners, strict=True)])

        return grouped(loop(0, log2(lanes), 1, joined(accs), combine_level), len(self.identity))

    def finish(self, acc: Values, length: Value) -> Value:
        """Returns the bits of the result, for a row of `length` elements."""
        recipe, total = self.recipe, acc[-1]
        if self.ordered and recipe.combine is Combine.ADD:
            # The fixed order adds the chunks to an initial +0.0, which turns a total of -0.0 into +0.0.
            total = self._combine_values(self.identity[0], total)
        if recipe.finish is Finish.DIVIDE_BY_LENGTH:
            divisor = emit(f"cvt.rn.{self._type}.s64", length, to=type(total))
            total = emit(f"div.rn.{self._type}", total, divisor)
        elif recipe.finish is Finish.SQUARE_ROOT:
            total = emit(f"sqrt.rn.{self._type}", total)
        if recipe.result in _HALF_TYPES:
            return emit(f"cvt.rn.{_HALF_TYPES[recipe.result]}x2.f32", Int32(0), total)
        return total

    # In memory an accumulator takes `acc_bytes`, and its index follows its value at byte 8.

    def store(self, address: Value, acc: Values) -> None:
        for i, value in enumerate(acc):
            store(address, width_of(value) // 8, [value], 8 * i)

    def store_if(self, address: Value, acc: Values, count: Value) -> None:
        """Stores the accumulator if `count` is positive."""
        for i, value in enumerate(acc):
            store_if(address + 8 * i, width_of(value) // 8, [value], count)

    def load(self, address: Value) -> Values:
        sizes = [width_of(value) // 8 for value in self.identity]
        return joined([load(address, size, size == 8, 8 * i) for i, size in enumerate(sizes)])

    def load_if(self, address: Value, count: Value) -> Values:
        """Returns the accumulator at the address if `count` is positive, and otherwise the identity."""
        fills = enumerate(self.identity)
        return joined([load_if(address, width_of(fill) // 8, fill, count, 0, 8 * i) for i, fill in fills])
