"""The two kernels for `add`, as functions that the CuTe DSL traces (`_backends/cute/dsl/`).

`out` may be exactly one of the inputs, so a thread reads an element before it overwrites it.

A *unit* is what a thread moves with one load: `width` elements, which are a 16-byte vector or one element.
Dims are numbered from the fastest dim of `out`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from cutlass import Int32, Int64, cute

from torch_reduce_ops._backends.cute.dsl.control import if_then, joined
from torch_reduce_ops._backends.cute.dsl.memory import load, load_if, pack_words, store, store_if
from torch_reduce_ops._backends.cute.dsl.ptx import Value, Values, clamp, constant, divide, emit, select
from torch_reduce_ops._backends.cute.dsl.thread import Thread, shared_memory, sync_block
from torch_reduce_ops._backends.gpu import MAX_THREADS

from .variants import AddArguments, AddTiles, AddUnits

_ADD_INSTRUCTIONS = {
    torch.float16: "add.rn.f16x2",
    torch.float32: "add.rn.f32",
    torch.float64: "add.rn.f64",
    torch.int32: "add.s32",
    torch.int64: "add.s64",
}
_TWO_BFLOAT16_ONES = 0x3F803F80


def _add_word(dtype: torch.dtype, a: Value, b: Value) -> Value:
    """Adds the elements that are packed in two registers."""
    if dtype in _ADD_INSTRUCTIONS:
        return emit(_ADD_INSTRUCTIONS[dtype], a, b)
    if dtype == torch.bfloat16:
        # Before sm_90, bfloat16 has no add. a * 1 + b is the same sum, and is also rounded once.
        return emit("fma.rn.bf16x2", a, constant(_TWO_BFLOAT16_ONES), b)
    # Each narrow integer's top bit is added separately, so that no carry reaches its neighbour.
    low_bits = 0x7F7F7F7F if dtype.itemsize == 1 else 0x7FFF7FFF
    return emit("add.s32", a & constant(low_bits), b & constant(low_bits)) ^ ((a ^ b) & constant(~low_bits))


def _add(dtype: torch.dtype, left: Values, right: Values) -> Values:
    return [_add_word(dtype, a, b) for a, b in zip(left, right, strict=True)]


class _Tensor:
    """An address with a layout. `dense_dim` is a dim whose stride is known at compile time to be 1."""

    def __init__(
        self, base: Value, size: int, shape: Sequence[Value], strides: Sequence[Value], dense_dim: int | None
    ) -> None:
        strides = tuple(1 if dim == dense_dim else strides[dim] for dim in range(len(shape)))
        self._base, self._element_bytes = base, size
        self._layout = cute.make_layout(tuple(shape), stride=strides)

    def offset_bytes(self, *index: Any) -> Value:
        """Returns an element's distance from the first. Dims that `index` leaves out are at 0."""
        zeros = [0] * (cute.rank(self._layout) - len(index))
        return Int64(cute.crd2idx((*index, *zeros), self._layout)) * self._element_bytes

    def address(self, *index: Any) -> Value:
        return self._base + self.offset_bytes(*index)


def _corner(args: AddArguments, number: Value, shape: Sequence[int]) -> Values:
    """Returns the index of the first element of a unit or tile, given its number and its `shape`.

    Units are numbered with dim 0 fastest. With three units of shape [4, 1] along dim 0, unit 5 starts at [8,
    1].
    """
    coordinates = []
    for extent in args.extents[: len(shape) - 1]:
        number, coordinate = divide(number, extent)
        coordinates.append(coordinate)
    return [coordinate * size for coordinate, size in zip([*coordinates, number], shape, strict=True)]


def add_units(variant: AddUnits, thread: Thread, args: AddArguments, *addresses: Value) -> None:
    """A block takes consecutive units, which are vectors or elements, and its threads take them in turn."""
    dtype, width, size = variant.dtype, variant.width, variant.dtype.itemsize
    unit_bytes, zero = width * size, constant(0, size == 8)
    dense = variant.flat or width > 1
    all_strides = args.left_strides, args.right_strides, args.out_strides
    *inputs, out = (
        _Tensor(base, size, args.sizes[: variant.rank], strides, 0 if dense and not broadcast else None)
        for base, strides, broadcast in zip(addresses, all_strides, (*variant.broadcast, False), strict=True)
    )
    per_block = thread.size_x * variant.units_per_thread
    first = thread.block * Int64(per_block) + Int64(thread.x)
    remaining = clamp(args.count - first, per_block)
    offsets = [thread.size_x * i for i in range(variant.units_per_thread)]
    corners = [_corner(args, first + Int64(offset), [width] + [1] * (variant.rank - 1)) for offset in offsets]
    thread.begin()

    def load_unit(address: Value, broadcast: bool, count: Value) -> Values:
        if broadcast:
            return pack_words(load_if(address, size, zero, count) * width, size)
        return load_if(address, unit_bytes, zero, count)

    loaded = [
        [load_unit(inputs[i].address(*corner), variant.broadcast[i], remaining - offset) for i in range(2)]
        for corner, offset in zip(corners, offsets, strict=True)
    ]
    for corner, offset, (left, right) in zip(corners, offsets, loaded, strict=True):
        store_if(out.address(*corner), unit_bytes, _add(dtype, left, right), remaining - offset)

    if variant.flat and width > 1:  # The first few threads take the elements after the last whole vector.
        tail_index = args.count * width + first

        def add_tail_element() -> None:
            left, right = (load(input.address(tail_index), size, size == 8) for input in inputs)
            store(out.address(tail_index), size, _add(dtype, left, right))

        if_then(tail_index < args.sizes[0], add_tail_element)


def add_tiles(variant: AddTiles, thread: Thread, args: AddArguments, *addresses: Value) -> None:
    """Adds a `right` that is fastest along dim 1 to a `left` and an `out` that are fastest along dim 0.

    A block takes a square tile, and transposes the tile of `right` in shared memory. A *line* is a row of a
    tile along its own operand's fastest dim. A thread takes unit `x` of the lines `y`, `y + step`, and so on.
    """
    (dtype, width, side), (left_base, right_base, out_base) = variant, addresses
    size = dtype.itemsize
    unit_bytes, zero = width * size, constant(0, size == 8)
    left = _Tensor(left_base, size, args.sizes, args.left_strides, 0 if width > 1 else None)
    right = _Tensor(right_base, size, args.sizes, args.right_strides, 1 if width > 1 else None)
    out = _Tensor(out_base, size, args.sizes, args.out_strides, 0 if width > 1 else None)
    start0, start1, *batch = _corner(args, thread.block, [side, side, 1, 1])
    size0, size1 = clamp(args.sizes[0] - start0, side), clamp(args.sizes[1] - start1, side)

    per_line, width_shift = side // width, width.bit_length() - 1
    x, y, step = thread.x & (per_line - 1), thread.x >> (per_line.bit_length() - 1), MAX_THREADS // per_line
    along, lines = x * width, range(0, side, step)
    # These count the tile's lines from this thread's first one on, and are 0 if its unit is out of bounds.
    right_lines = select(along < size1, size0 - y, Int32(0))
    out_lines = select(along < size0, size1 - y, Int32(0))
    index = start0 + Int64(along), start1 + Int64(y), *batch
    left_address, out_address = left.address(*index), out.address(*index)
    right_address = right.address(start0 + Int64(y), start1 + Int64(along), *batch)
    left_step, right_step = left.offset_bytes(0, step), right.offset_bytes(step)
    out_step = out.offset_bytes(0, step)
    thread.begin()

    def load_lines(address: Value, step_bytes: Value, count: Value) -> list[Values]:
        return [
            load_if(address + step_bytes * i, unit_bytes, zero, count, line) for i, line in enumerate(lines)
        ]

    right_units = load_lines(right_address, right_step, right_lines)
    left_units = load_lines(left_address, left_step, out_lines)

    # XOR permutes each line's units, which spreads a column of the tile over the banks. Element (i, j) of
    # `right` is stored in row i at column `j ^ (i // width * width)`. With a width of 4, element (9, 2) is in
    # row 9 at column 10.
    shared, line_bytes = shared_memory(), side * size
    for line, unit in zip(lines, right_units, strict=True):
        row = y + line
        store(shared + row * line_bytes + (x ^ (row >> width_shift)) * unit_bytes, unit_bytes, unit)
    sync_block()
    for i, (line, unit) in enumerate(zip(lines, left_units, strict=True)):
        column = shared + along * line_bytes + ((y + line) ^ along) * size
        elements = joined([load(column, size, size == 8, j * line_bytes) for j in range(width)])
        address = out_address + out_step * i
        store_if(address, unit_bytes, _add(dtype, unit, pack_words(elements, size)), out_lines, line)
