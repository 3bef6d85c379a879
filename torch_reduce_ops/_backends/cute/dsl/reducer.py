"""A recipe as instructions: lift an element, combine two accumulators, finish one.

An accumulator is a list: its value, then an Int64 index if the recipe has one.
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

from .memory import load, load_if, store, store_if
from .ptx import Value, Values, asm, constant, grouped, joined, log2, loop, op, width_of

T = TypeVar("T")

_BITWISE = {Combine.OR: "or", Combine.AND: "and", Combine.XOR: "xor"}
_FLOAT_FORMATS = {torch.float16: "<e", torch.float32: "<f", torch.float64: "<d"}
_HALF_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16"}


def _bits(number: float, dtype: torch.dtype) -> int:
    if dtype == torch.bfloat16:
        return _bits(number, torch.float32) >> 16
    if dtype.is_floating_point:
        return int.from_bytes(struct.pack(_FLOAT_FORMATS[dtype], number), "little")
    return int(number) % (1 << 8 * dtype.itemsize)


def tree(values: list[T], combine: Callable[[T, T], T]) -> T:
    """Neighbours first, then neighbours of those. Takes a power of two of values."""
    while len(values) > 1:
        values = [combine(a, b) for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]


class Reducer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.ordered = recipe, recipe.ordered
        self.size = recipe.element.itemsize
        self.per_vector = VECTOR_BYTES // self.size
        self.acc_bytes = accumulator_bytes(recipe)
        self._float = recipe.accumulator.is_floating_point
        self._bits = 8 * recipe.accumulator.itemsize
        self._type = f"{'f' if self._float else 's'}{self._bits}"
        self._greatest = recipe.combine in (Combine.MAX, Combine.ARGMAX)
        # Whether words can be combined before they are taken apart.
        any_integer = recipe.combine is Combine.OR and not recipe.element.is_floating_point
        self._wordwise = recipe.combine in _BITWISE and (recipe.lift is Lift.SAME or any_integer)

        element = _bits(recipe.identity, recipe.element)
        self.padding = constant(sum(element << at for at in range(0, 64, 8 * self.size)), self.size == 8)
        """A word of elements that change no result."""
        value = constant(_bits(recipe.identity, recipe.accumulator), self._bits == 64)
        self.identity = [value, Int64(2**63 - 1)] if recipe.indexed else [value]

    def _element(self, word: Value, place: int) -> Value:
        """Widened to a whole register."""
        dtype, bits = self.recipe.element, 8 * self.size
        if self.size >= 4:
            return word
        if dtype == torch.bfloat16:
            code = "and.b32 $0, $1, 0xffff0000;" if place else "shl.b32 $0, $1, 16;"
        elif dtype == torch.float16:
            code = f".reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{place};"
        else:
            code = f"bfe.{'s' if dtype.is_signed else 'u'}32 $0, $1, {place * bits}, {bits};"
        return asm(code, [Int32], word)[0]

    def _elements(self, words: Values, count: int) -> Values:
        per_word = max(1, 4 // self.size)
        return [self._element(words[i // per_word], i % per_word) for i in range(count)]

    def _lift(self, value: Value) -> Value:
        """Leaves an integer as wide as it came."""
        lift, bits = self.recipe.lift, width_of(value)
        if lift is Lift.NONZERO:
            # The shift drops a float's sign.
            shift = int(self.recipe.element.is_floating_point)
            code = f".reg .pred p; .reg .b{bits} t; shl.b{bits} t, $1, {shift}; setp.ne.b{bits} p, t, 0; "
            return asm(code + "selp.b32 $0, 1, 0, p;", [Int32], value)[0]
        if self._float and bits < self._bits:
            value = op("cvt.f64.f32", value, to=Int64)
        if lift is Lift.DROP_NAN:
            code = f".reg .pred p; setp.num.{self._type} p, $1, $1; selp.b{self._bits} $0, $1, 0, p;"
            return asm(code, [type(value)], value)[0]
        if lift is Lift.SQUARE:
            return op(f"mul.rn.{self._type}", value, value)
        return op(f"abs.{self._type}", value) if lift is Lift.ABS else value

    def _combine_values(self, a: Value, b: Value) -> Value:
        combine, bits = self.recipe.combine, width_of(a)
        if combine in _BITWISE:
            return op(f"{_BITWISE[combine]}.b{bits}", a, b)
        if combine is Combine.ADD:
            return op(f"add.rn.f{bits}" if self._float else f"add.s{bits}", a, b)
        if combine is Combine.MULTIPLY:
            return op(f"mul.rn.f{bits}" if self._float else f"mul.lo.s{bits}", a, b)
        name = "max" if self._greatest else "min"
        if self._type != "f64":
            return op(f"{name}{'.NaN' * self._float}.{self._type}", a, b)
        # float64 has no form that keeps NaN. Equal values differ only as opposite zeros.
        code = (
            f".reg .pred p; .reg .b64 t; {name}.f64 t, $1, $2; setp.eq.f64 p, $1, $2; "
            f"@p {'and' if self._greatest else 'or'}.b64 t, $1, $2; "
            "setp.nan.f64 p, $1, $2; selp.b64 $0, 0x7ff8000000000000, t, p;"
        )
        return asm(code, [Int64], a, b)[0]

    def _beats(self, predicate: str, a: str, b: str) -> str:
        """Sets the predicate if `a` is strictly better than `b`. A NaN beats all but a NaN."""
        better = "gt" if self._greatest else "lt"
        if not self._float:
            return f"setp.{better}.{self._type} {predicate}, {a}, {b}; "
        return (
            f"setp.num.{self._type} {predicate}, {b}, {b}; "
            f"setp.{better}u.and.{self._type} {predicate}, {a}, {b}, {predicate}; "
        )

    def combine(self, a: Values, b: Values) -> Values:
        if not self.recipe.indexed:
            return [self._combine_values(a[0], b[0])]
        code = (
            f".reg .pred p, q; {self._beats('p', '$4', '$2')}{self._beats('q', '$2', '$4')}"
            "setp.lt.and.s64 q, $5, $3, !q; or.pred p, p, q; "
            f"selp.b{self._bits} $0, $4, $2, p; selp.b64 $1, $5, $3, p;"
        )
        return asm(code, [type(a[0]), Int64], *a, *b)

    def _reduce(self, elements: Values, first: Value, step: Value) -> Values:
        """The subtree over elements whose places in the row are `first`, `first + step`, ..."""
        if self.recipe.indexed:
            # In order, so that no 64-bit index is compared or moved.
            best, place = elements[0], Int32(0)
            for i, value in enumerate(elements[1:], 1):
                code = (
                    f".reg .pred p; {self._beats('p', '$4', '$2')}"
                    f"selp.b{self._bits} $0, $4, $2, p; selp.b32 $1, {i}, $3, p;"
                )
                best, place = asm(code, [type(best), Int32], best, place, value)
            return [best, first + Int64(place * step)]
        values, kind = [self._lift(element) for element in elements], type(self.identity[0])
        # So few narrow integers cannot overflow a 32-bit sum.
        if not (self.recipe.combine is Combine.ADD and self.size <= 2):
            values = [value if isinstance(value, kind) else kind(value) for value in values]
        return [kind(tree(values, self._combine_values))]

    def along(self, units: list[Values], count: int, first: Value) -> Values:
        """Reduces units of `count` elements each, which are neighbours in a row from `first`."""
        if self._wordwise:
            count, units = count // len(units[0]), [[tree(joined(units), self._combine_values)]]
        return self._reduce(joined([self._elements(words, count) for words in units]), first, 1)

    def down(self, vectors: list[Values], count: int, first: Value, step: Value) -> list[Values]:
        """Reduces each of `count` columns over vectors from the rows `first`, `first + step`, ..."""
        if self._wordwise:
            vectors = [[tree(list(words), self._combine_values) for words in zip(*vectors, strict=True)]]
        rows = [self._elements(vector, count) for vector in vectors]
        return [self._reduce(list(column), first, step) for column in zip(*rows, strict=True)]

    def across_lanes(self, accs: list[Values], lanes: Value) -> list[Values]:
        """Gives each lane the tree over its aligned group. The promised one needs ascending offsets."""

        def level(index: Value, state: Values) -> Values:
            offset = Int32(1) << index
            mine = grouped(state, len(self.identity))
            theirs = [[_shuffle(value, offset) for value in acc] for acc in mine]
            return joined([self.combine(a, b) for a, b in zip(mine, theirs, strict=True)])

        return grouped(loop(0, log2(lanes), 1, joined(accs), level), len(self.identity))

    def finish(self, acc: Values, length: Value) -> Value:
        """The result's bits."""
        recipe, total = self.recipe, acc[-1]
        if self.ordered and recipe.combine is Combine.ADD:
            # The fold over chunks starts from +0.0, which a lone -0.0 shows.
            total = self._combine_values(self.identity[0], total)
        if recipe.finish is Finish.DIVIDE_BY_LENGTH:
            total = op(f"div.rn.{self._type}", total, op(f"cvt.rn.{self._type}.s64", length, to=type(total)))
        elif recipe.finish is Finish.SQUARE_ROOT:
            total = op(f"sqrt.rn.{self._type}", total)
        if recipe.result in _HALF_NAMES:
            return op(f"cvt.rn.{_HALF_NAMES[recipe.result]}x2.f32", Int32(0), total)
        return total

    def save(self, address: Value, acc: Values) -> None:
        for i, value in enumerate(acc):
            store(address, width_of(value) // 8, [value], 8 * i)

    def save_if(self, address: Value, acc: Values, left: Value) -> None:
        """Only if `left` is positive."""
        for i, value in enumerate(acc):
            store_if(address + 8 * i, width_of(value) // 8, [value], left)

    def fetch(self, address: Value) -> Values:
        sizes = [width_of(value) // 8 for value in self.identity]
        return joined([load(address, size, size == 8, 8 * i) for i, size in enumerate(sizes)])

    def fetch_if(self, address: Value, left: Value) -> Values:
        """The identity unless `left` is positive."""
        parts = enumerate(self.identity)
        return joined([load_if(address, width_of(fill) // 8, fill, left, 0, 8 * i) for i, fill in parts])


def _shuffle(value: Value, offset: Value) -> Value:
    if isinstance(value, Int32):
        return Int32(cute.arch.shuffle_sync_bfly(value, offset))
    halves = asm("mov.b64 {$0, $1}, $2;", [Int32, Int32], value)
    return asm("mov.b64 $0, {$1, $2};", [Int64], *(_shuffle(half, offset) for half in halves))[0]
