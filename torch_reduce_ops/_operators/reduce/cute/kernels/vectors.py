"""Loads a reduction's input in vectors of 16 bytes, at any alignment.

The order of summation depends on each element's index in its row, and must not depend on its address. So
vectors are counted from the row's start, wherever that falls in memory. Each vector comes with its
`remaining` bytes, which is the distance from its start to the row's end. Bytes past that end must be the
reducer's *padding*, which is a value that changes no result, such as 0 for a sum. A *word* is one register.
"""

from __future__ import annotations

from collections.abc import Callable

from cutlass import Boolean, Int32, Int64

from torch_reduce_ops._backends.cute.dsl.control import grouped, if_else, joined, loop
from torch_reduce_ops._backends.cute.dsl.memory import load_if
from torch_reduce_ops._backends.cute.dsl.ptx import Value, Values, asm, emit, minimum, select
from torch_reduce_ops._backends.cute.dsl.reducer import Reducer
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..variants import Access

_WORDS = VECTOR_BYTES // 4


def gather_vectors(
    reducer: Reducer, address_of: Callable[[int, Value], Value], remaining: Values
) -> list[Values]:
    """Returns vectors that are loaded by single elements. Element j of vector i is at `address_of(i, j)`."""
    size, padding = reducer.element_bytes, reducer.padding
    words = 2 if size == 8 else _WORDS

    def shift_in_element(element: Value, state: Values) -> Values:
        """Shifts each vector down by one element, and puts the newly loaded element at its top."""
        shifted = []
        for i, vector in enumerate(grouped(state, words)):
            vector += load_if(address_of(i, element), size, padding, remaining[i] - element * size)
            if size >= 4:
                shifted += vector[1:]
            else:
                shifted += [emit("shf.r.wrap.b32", *vector[j : j + 2], Int32(8 * size)) for j in range(words)]
        return shifted

    empty = [padding] * (words * len(remaining))
    return grouped(loop(0, Int32(reducer.per_vector), 1, empty, shift_in_element), words)


def _funnel_shift(words: Values, shift: Value, element_bytes: int) -> Values:
    """Returns the 16 bytes that start at byte `shift`, which is below 16, of the 32 bytes in `words`.

    Registers cannot be indexed at run time, so this shifts by 8 bytes, by 4 bytes, and then by the rest. A
    shift of 6 drops one word, and then 16 bits, since `shf.r.wrap` takes its 48 bits modulo 32.
    """
    by_two_words, by_one_word = (shift & 8) != 0, (shift & 4) != 0
    needed = _WORDS if element_bytes == 4 else _WORDS + 1
    words = [select(by_two_words, words[i + 2], words[i]) for i in range(needed + 1)]
    words = [select(by_one_word, words[i + 1], words[i]) for i in range(needed)]
    if element_bytes == 4:
        return words
    bits = shift * 8
    return [emit("shf.r.wrap.b32", words[i], words[i + 1], bits) for i in range(_WORDS)]


def load_vectors(
    reducer: Reducer, access: Access, addresses: Values, remaining: Values, near_an_end: Callable[[], Boolean]
) -> list[Values]:
    """Returns the vector at each address. All loads are issued before any is used.

    With Access.SHIFTED, the bytes of a vector that lie past the row's end are unspecified until `padded`
    replaces them. Where `near_an_end` says that its loads could leave the input, it loads single elements.
    """
    padding, size = reducer.padding, reducer.element_bytes
    if access is not Access.SHIFTED:
        part = VECTOR_BYTES if access is Access.ALIGNED else VECTOR_BYTES // 2
        starts = range(0, VECTOR_BYTES, part)
        return [
            joined([load_if(address, part, padding, count, start, start) for start in starts])
            for address, count in zip(addresses, remaining, strict=True)
        ]

    def by_elements() -> Values:
        return joined(gather_vectors(reducer, lambda i, j: addresses[i] + Int64(j * size), remaining))

    def by_vectors() -> Values:
        loaded = []
        for address, count in zip(addresses, remaining, strict=True):
            shift, aligned = Int32(address) & (VECTOR_BYTES - 1), address & -VECTOR_BYTES
            end = shift + minimum(count, VECTOR_BYTES)
            low = load_if(aligned, VECTOR_BYTES, padding, count)
            high = load_if(aligned, VECTOR_BYTES, padding, end, above=VECTOR_BYTES, offset=VECTOR_BYTES)
            loaded.append((low + high, shift))
        return joined([_funnel_shift(words, shift, size) for words, shift in loaded])

    words = if_else(near_an_end(), by_elements, by_vectors, like=[padding] * (_WORDS * len(addresses)))
    return grouped(words, _WORDS)


def padded(reducer: Reducer, vector: Values, remaining: Value) -> Values:
    """Returns a vector of 32-bit words, with padding after its first `remaining` bytes.

    With 6 bytes remaining, word 0 and the low half of word 1 are kept.
    """
    code = (  # `m` becomes a mask of the word's bits to keep. The `lop3` is `(m & word) | (~m & padding)`.
        ".reg .b32 m; mad.lo.s32 m, $2, 8, {}; max.s32 m, m, 0; shf.l.clamp.b32 m, 0xffffffff, 0, m; "
        "lop3.b32 $0, m, $1, $3, 0xca;"
    )
    words = enumerate(vector)
    return joined([asm(code.format(-32 * i), [Int32], word, remaining, reducer.padding) for i, word in words])
