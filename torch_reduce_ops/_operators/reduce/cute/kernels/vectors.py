"""Reading the input in vectors of 16 bytes. The tree counts from a row's start, so a vector does too,
wherever that falls in memory."""

from __future__ import annotations

from collections.abc import Callable

from cutlass import Boolean, Int32, Int64

from torch_reduce_ops._backends.cute.dsl.memory import load_if
from torch_reduce_ops._backends.cute.dsl.ptx import (
    Value,
    Values,
    asm,
    either,
    grouped,
    joined,
    loop,
    op,
    select,
    smaller,
)
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..variants import Access

_WORDS = VECTOR_BYTES // 4


def near_an_end(input: Value, span_bytes: Value, lowest: Value, highest: Value) -> Boolean:
    """Whether aligned loads around vectors from `lowest` to `highest` could reach outside the input."""
    return (lowest < input + VECTOR_BYTES) | (highest > input + span_bytes - 2 * VECTOR_BYTES)


def gather_vectors(r: Reducer, address_of: Callable[[int, Value], Value], lefts: Values) -> list[Values]:
    """Vector `i` gets the elements at `address_of(i, 0)`, `address_of(i, 1)`, ..., up to `lefts[i]` bytes."""
    words = 2 if r.size == 8 else _WORDS

    def shift_in(index: Value, state: Values) -> Values:
        after = []
        for i, vector in enumerate(grouped(state, words)):
            vector += load_if(address_of(i, index), r.size, r.padding, lefts[i] - index * r.size)
            if r.size >= 4:
                after += vector[1:]
            else:
                after += [op("shf.r.wrap.b32", *vector[j : j + 2], Int32(8 * r.size)) for j in range(words)]
        return after

    return grouped(loop(0, Int32(r.per_vector), 1, [r.padding] * (words * len(lefts)), shift_in), words)


def _shifted(words: Values, shift: Value, size: int) -> Values:
    """The 16 bytes from byte `shift` of the 32 in `words`."""
    by_two, by_one = (shift & 8) != 0, (shift & 4) != 0
    kept = _WORDS + (size < 4)
    words = [select(by_two, words[i + 2], words[i]) for i in range(kept + 1)]
    words = [select(by_one, words[i + 1], words[i]) for i in range(kept)]
    if size == 4:
        return words
    bits = shift * 8
    return [op("shf.r.wrap.b32", words[i], words[i + 1], bits) for i in range(_WORDS)]


def load_vectors(
    r: Reducer, access: Access, addresses: Values, lefts: Values, near_end: Callable[[], Boolean]
) -> list[Values]:
    """The first `lefts[i]` bytes of each vector, then padding. All loads are issued before any is used.

    A shifted vector that is only partly there has an unspecified tail: see `padded`.
    """
    wanted = list(zip(addresses, lefts, strict=True))
    if access is not Access.SHIFTED:
        unit = VECTOR_BYTES if access is Access.ALIGNED else VECTOR_BYTES // 2
        starts = range(0, VECTOR_BYTES, unit)
        return [joined([load_if(at, unit, r.padding, left, n, n) for n in starts]) for at, left in wanted]

    def by_elements() -> Values:
        return joined(gather_vectors(r, lambda i, index: addresses[i] + Int64(index * r.size), lefts))

    def by_vectors() -> Values:
        loaded = []
        for address, left in wanted:
            shift, floor = Int32(address) & (VECTOR_BYTES - 1), address & -VECTOR_BYTES
            reach = shift + smaller(left, VECTOR_BYTES)
            low = load_if(floor, VECTOR_BYTES, r.padding, left)
            loaded.append(
                (low + load_if(floor, VECTOR_BYTES, r.padding, reach, VECTOR_BYTES, VECTOR_BYTES), shift)
            )
        return joined([_shifted(words, shift, r.size) for words, shift in loaded])

    return grouped(either(near_end(), by_elements, by_vectors, [r.padding] * (_WORDS * len(wanted))), _WORDS)


def padded(r: Reducer, vector: Values, left: Value) -> Values:
    """A shifted vector, with padding after its first `left` bytes."""
    code = (
        ".reg .b32 m; mad.lo.s32 m, $2, 8, {}; max.s32 m, m, 0; shf.l.clamp.b32 m, 0xffffffff, 0, m; "
        "lop3.b32 $0, m, $1, $3, 0xca;"
    )
    return [asm(code.format(-32 * i), [Int32], word, left, r.padding)[0] for i, word in enumerate(vector)]
