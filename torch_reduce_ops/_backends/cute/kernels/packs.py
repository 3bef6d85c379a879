"""Reading the input in packs of 16 bytes. The tree counts from a row's start, so a pack does too,
wherever that falls in memory."""

from __future__ import annotations

from collections.abc import Callable

from cutlass import Boolean, Int32, Int64

from ...._problem import PACK_BYTES
from ..launch import Access
from .memory import load_if
from .ptx import Value, Values, asm, either, grouped, joined, loop, op, select, smaller
from .reducer import Reducer

_WORDS = PACK_BYTES // 4


def near_an_end(input: Value, span_bytes: Value, lowest: Value, highest: Value) -> Boolean:
    """Whether aligned loads around packs from `lowest` to `highest` could reach outside the input."""
    return (lowest < input + PACK_BYTES) | (highest > input + span_bytes - 2 * PACK_BYTES)


def gather_packs(r: Reducer, address_of: Callable[[int, Value], Value], lefts: Values) -> list[Values]:
    """Pack `i` gets the elements at `address_of(i, 0)`, `address_of(i, 1)`, ..., up to `lefts[i]` bytes."""
    words = 2 if r.size == 8 else _WORDS

    def shift_in(index: Value, state: Values) -> Values:
        after = []
        for i, pack in enumerate(grouped(state, words)):
            pack += load_if(address_of(i, index), r.size, r.padding, lefts[i] - index * r.size)
            if r.size >= 4:
                after += pack[1:]
            else:
                after += [op("shf.r.wrap.b32", *pack[j : j + 2], Int32(8 * r.size)) for j in range(words)]
        return after

    return grouped(loop(0, Int32(r.per_pack), 1, [r.padding] * (words * len(lefts)), shift_in), words)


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


def load_packs(
    r: Reducer, access: Access, addresses: Values, lefts: Values, near_end: Callable[[], Boolean]
) -> list[Values]:
    """The first `lefts[i]` bytes of each pack, then padding. All loads are issued before any is used.

    A shifted pack that is only partly there has an unspecified tail: see `padded`.
    """
    wanted = list(zip(addresses, lefts, strict=True))
    if access is not Access.SHIFTED:
        unit = PACK_BYTES if access is Access.ALIGNED else PACK_BYTES // 2
        starts = range(0, PACK_BYTES, unit)
        return [joined([load_if(at, unit, r.padding, left, n, n) for n in starts]) for at, left in wanted]

    def by_elements() -> Values:
        return joined(gather_packs(r, lambda i, index: addresses[i] + Int64(index * r.size), lefts))

    def by_vectors() -> Values:
        loaded = []
        for address, left in wanted:
            shift, floor = Int32(address) & (PACK_BYTES - 1), address & -PACK_BYTES
            reach = shift + smaller(left, PACK_BYTES)
            low = load_if(floor, PACK_BYTES, r.padding, left)
            loaded.append((low + load_if(floor, PACK_BYTES, r.padding, reach, PACK_BYTES, PACK_BYTES), shift))
        return joined([_shifted(words, shift, r.size) for words, shift in loaded])

    return grouped(either(near_end(), by_elements, by_vectors, [r.padding] * (_WORDS * len(wanted))), _WORDS)


def padded(r: Reducer, pack: Values, left: Value) -> Values:
    """A shifted pack, with padding after its first `left` bytes."""
    code = (
        ".reg .b32 m; mad.lo.s32 m, $2, 8, {}; max.s32 m, m, 0; shf.l.clamp.b32 m, 0xffffffff, 0, m; "
        "lop3.b32 $0, m, $1, $3, 0xca;"
    )
    return [asm(code.format(-32 * i), [Int32], word, left, r.padding)[0] for i, word in enumerate(pack)]
