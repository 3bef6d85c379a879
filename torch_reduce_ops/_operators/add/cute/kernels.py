"""Elementwise addition over CuTe layouts. `out` may be exactly an input, so a thread reads what it
will overwrite before it writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from cutlass import Int32, Int64, cute

from torch_reduce_ops._backends.cute.dsl.memory import load, load_if, store, store_if, words_of
from torch_reduce_ops._backends.cute.dsl.ptx import (
    Value,
    Values,
    clamped,
    constant,
    divide,
    joined,
    op,
    select,
    when,
)
from torch_reduce_ops._backends.cute.dsl.thread import Thread, shared_memory, sync_block
from torch_reduce_ops._backends.gpu import MAX_THREADS
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from .variants import AddArguments, AddTiles, AddUnits

_ADDS = {
    torch.float16: "add.rn.f16x2",
    torch.float32: "add.rn.f32",
    torch.float64: "add.rn.f64",
    torch.int32: "add.s32",
    torch.int64: "add.s64",
}


def _add_word(dtype: torch.dtype, a: Value, b: Value) -> Value:
    if dtype in _ADDS:
        return op(_ADDS[dtype], a, b)
    if dtype == torch.bfloat16:
        # Before sm_90 bfloat16 has no add. a * 1 + b is the same sum, rounded once.
        return op("fma.rn.bf16x2", a, constant(0x3F803F80), b)
    # Each element's top bit is added apart, so that no carry reaches its neighbour.
    low = 0x7F7F7F7F if dtype.itemsize == 1 else 0x7FFF7FFF
    return op("add.s32", a & constant(low), b & constant(low)) ^ ((a ^ b) & constant(~low))


def _add(dtype: torch.dtype, left: Values, right: Values) -> Values:
    return [_add_word(dtype, a, b) for a, b in zip(left, right, strict=True)]


class _Operand:
    """An address and a layout. `dense` is a dim whose stride is known to be 1."""

    def __init__(
        self, base: Value, size: int, sizes: Sequence[Value], strides: Sequence[Value], dense: int | None
    ) -> None:
        known = tuple(1 if dim == dense else strides[dim] for dim in range(len(sizes)))
        self._base, self._size, self._layout = base, size, cute.make_layout(tuple(sizes), stride=known)

    def offset(self, *place: Any) -> Value:
        """In bytes. Dims that `place` leaves out are at 0."""
        rest = [0] * (cute.rank(self._layout) - len(place))
        return Int64(cute.crd2idx((*place, *rest), self._layout)) * self._size

    def address(self, *place: Any) -> Value:
        return self._base + self.offset(*place)


def _place(a: AddArguments, index: Value, scales: Sequence[int]) -> Values:
    """The first element of a unit or tile that is `scales[dim]` long in each dim."""
    place = []
    for extent in a.extents[: len(scales) - 1]:
        index, remainder = divide(index, extent)
        place.append(remainder)
    return [at * scale for at, scale in zip([*place, index], scales, strict=True)]


def add_units(v: AddUnits, t: Thread, a: AddArguments, left: Value, right: Value, out: Value) -> None:
    """A block takes a tile of consecutive units, each a vector or one element."""
    size = v.dtype.itemsize
    unit_bytes, zero = v.width * size, constant(0, size == 8)
    dense = v.flat or v.width > 1
    *inputs, result = (
        _Operand(base, size, a.sizes[: v.rank], strides, 0 if dense and not broadcast else None)
        for base, strides, broadcast in zip(
            (left, right, out), (a.left, a.right, a.out), (*v.broadcast, False), strict=True
        )
    )
    per_block = t.size_x * v.units_per_thread
    first = t.block * Int64(per_block) + Int64(t.x)
    remaining = clamped(a.count - first, per_block)
    offsets = [t.size_x * i for i in range(v.units_per_thread)]
    places = [_place(a, first + Int64(offset), [v.width] + [1] * (v.rank - 1)) for offset in offsets]
    t.begin()

    def read(address: Value, broadcast: bool, wanted: Value) -> Values:
        if not broadcast:
            return load_if(address, unit_bytes, zero, wanted)
        return words_of(load_if(address, size, zero, wanted) * (VECTOR_BYTES // size), size)

    loaded = [
        [read(inputs[i].address(*place), v.broadcast[i], remaining - offset) for i in range(2)]
        for place, offset in zip(places, offsets, strict=True)
    ]
    for place, offset, pair in zip(places, offsets, loaded, strict=True):
        store_if(result.address(*place), unit_bytes, _add(v.dtype, *pair), remaining - offset)

    if v.flat and v.width > 1:
        past_vectors = a.count * v.width + first

        def add_tail() -> None:
            pair = [load(input.address(past_vectors), size, size == 8) for input in inputs]
            store(result.address(past_vectors), size, _add(v.dtype, *pair))

        when(past_vectors < a.sizes[0], add_tail)


def add_tiles(v: AddTiles, t: Thread, a: AddArguments, left: Value, right: Value, out: Value) -> None:
    """For a `right` whose fastest dim is dim 1: a square tile of it is transposed in shared memory."""
    size, packed = v.dtype.itemsize, v.width > 1
    unit_bytes, zero = v.width * size, constant(0, size == 8)
    lefts = _Operand(left, size, a.sizes, a.left, 0 if packed else None)
    rights = _Operand(right, size, a.sizes, a.right, 1 if packed else None)
    results = _Operand(out, size, a.sizes, a.out, 0 if packed else None)
    at0, at1, *rest = _place(a, t.block, [v.side, v.side, 1, 1])
    size0, size1 = clamped(a.sizes[0] - at0, v.side), clamped(a.sizes[1] - at1, v.side)

    # A thread has unit `x` of the lines `y`, `y + step`, .... Lines follow an operand's fastest dim.
    per_line, width_shift = v.side // v.width, v.width.bit_length() - 1
    x, y, step = t.x & (per_line - 1), t.x >> (per_line.bit_length() - 1), MAX_THREADS // per_line
    along, lines = x * v.width, range(0, v.side, step)
    right_lines = select(along < size1, size0 - y, Int32(0))
    out_lines = select(along < size0, size1 - y, Int32(0))
    place = at0 + Int64(along), at1 + Int64(y), *rest
    left_at, out_at = lefts.address(*place), results.address(*place)
    right_at = rights.address(at0 + Int64(y), at1 + Int64(along), *rest)
    left_step, right_step, out_step = lefts.offset(0, step), rights.offset(step), results.offset(0, step)
    t.begin()
    transposed = [
        load_if(right_at + right_step * i, unit_bytes, zero, right_lines, n) for i, n in enumerate(lines)
    ]
    straight = [load_if(left_at + left_step * i, unit_bytes, zero, out_lines, n) for i, n in enumerate(lines)]

    # A line's units are permuted by XOR, which spreads a column of the tile over the banks.
    shared, line_bytes = shared_memory(), v.side * size
    for line, words in zip(lines, transposed, strict=True):
        row = y + line
        store(shared + row * line_bytes + (x ^ (row >> width_shift)) * unit_bytes, unit_bytes, words)
    sync_block()
    for i, (line, words) in enumerate(zip(lines, straight, strict=True)):
        column = shared + along * line_bytes + ((y + line) ^ along) * size
        elements = joined([load(column, size, size == 8, j * line_bytes) for j in range(v.width)])
        store_if(
            out_at + out_step * i, unit_bytes, _add(v.dtype, words, words_of(elements, size)), out_lines, line
        )
