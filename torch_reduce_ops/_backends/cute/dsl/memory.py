"""Loads and stores, in words. A word is a register of 64 bits for elements of 8 bytes, and of 32 otherwise.

An Int64 address points to global memory, and an Int32 address to shared memory. Each access moves `size`
bytes, and must be aligned to that. An `offset` is a constant number of bytes that is added to the address.
"""

from __future__ import annotations

from cutlass import Int32, Int64

from .ptx import Value, Values, asm, constant, emit, width_of


def _access(verb: str, address: Value, size: int, words: int, offset: int) -> str:
    """Returns the PTX of a load or a store. The words are $0, $1, ..., and the address comes after them."""
    space = "global" if isinstance(address, Int64) else "shared"
    vector, registers, memory = "", "$0", f"[${words}+{offset}]"
    if words > 1:
        vector, registers = f".v{words}", "{" + ", ".join(f"${i}" for i in range(words)) + "}"
    operands = f"{registers}, {memory}" if verb == "ld" else f"{memory}, {registers}"
    return f"{verb}.{space}{vector}.u{8 * size // words} {operands};"


def load(address: Value, size: int, is_64_bit: bool, offset: int = 0) -> Values:
    """Returns the loaded words. A load of fewer than four bytes is zero-extended to one word."""
    words = max(1, size // (8 if is_64_bit else 4))
    code = _access("ld", address, size, words, offset)
    return asm(code, [Int64 if is_64_bit else Int32] * words, address, effects=True)


def load_if(address: Value, size: int, fill: Value, count: Value, above: int = 0, offset: int = 0) -> Values:
    """Loads words of the type of `fill` if `count > above`, and otherwise returns `fill` for each word.

    `count` is an Int32, usually the number of bytes or rows that remain. This is a predicated load and not a
    branch, so several can be in flight.
    """
    bits = width_of(fill)
    words = max(1, 8 * size // bits)
    fills = "".join(f"mov.b{bits} ${i}, ${words + 2}; " for i in range(words))
    code = f".reg .pred p; setp.gt.s32 p, ${words + 1}, {above}; {fills}"
    code += f"@p {_access('ld', address, size, words, offset)}"
    return asm(code, [type(fill)] * words, address, count, fill, effects=True)


def store(address: Value, size: int, words: Values, offset: int = 0) -> None:
    asm(_access("st", address, size, len(words), offset), [], *words, address, effects=True)


def store_if(address: Value, size: int, words: Values, count: Value, above: int = 0) -> None:
    """Stores if `count > above`, with no branch."""
    code = f".reg .pred p; setp.gt.s32 p, ${len(words) + 1}, {above}; "
    asm(code + f"@p {_access('st', address, size, len(words), 0)}", [], *words, address, count, effects=True)


def pack_words(elements: Values, element_bytes: int) -> Values:
    """Packs the low `element_bytes` of each register into words, with the first element lowest.

    The number of elements must be a power of two. The bytes 0x11, 0x22, 0x33 and 0x44 become 0x44332211.
    """
    # Each round halves the registers: first by pairing bytes, and then by pairing 16-bit halves.
    for part_bytes, selector in ((1, 0x0040), (2, 0x5410)):
        if element_bytes <= part_bytes and len(elements) > 1:
            pairs = zip(elements[::2], elements[1::2], strict=True)
            elements = [emit("prmt.b32", low, high, constant(selector)) for low, high in pairs]
    return elements
