"""Loads and stores of words: 64 bits each for elements of 8 bytes, and 32 bits for the rest.

An Int64 address is global, and an Int32 one is shared.
"""

from __future__ import annotations

from cutlass import Int32, Int64

from .ptx import Value, Values, asm, constant, op, width_of


def _instruction(verb: str, address: Value, size: int, words: int) -> str:
    space = "global" if isinstance(address, Int64) else "shared"
    return f"{verb}.{space}{f'.v{words}' if words > 1 else ''}.u{8 * size // words}"


def _registers(count: int) -> str:
    names = ", ".join(f"${i}" for i in range(count))
    return f"{{{names}}}" if count > 1 else names


def load(address: Value, size: int, wide: bool, offset: int = 0) -> Values:
    """`size` aligned bytes. Fewer than four are zero-extended."""
    n = max(1, size // (8 if wide else 4))
    code = f"{_instruction('ld', address, size, n)} {_registers(n)}, [${n}+{offset}];"
    return asm(code, [Int64 if wide else Int32] * n, address, effects=True)


def load_if(address: Value, size: int, fill: Value, left: Value, beyond: int = 0, offset: int = 0) -> Values:
    """As `load` if `left > beyond`; else each word is `fill`. No branch, so that loads overlap."""
    bits = width_of(fill)
    n = max(1, 8 * size // bits)
    code = (
        f".reg .pred p; setp.gt.s32 p, ${n + 1}, {beyond}; "
        + "".join(f"mov.b{bits} ${i}, ${n + 2}; " for i in range(n))
        + f"@p {_instruction('ld', address, size, n)} {_registers(n)}, [${n}+{offset}];"
    )
    return asm(code, [type(fill)] * n, address, left, fill, effects=True)


def store(address: Value, size: int, words: Values, offset: int = 0) -> None:
    n = len(words)
    code = f"{_instruction('st', address, size, n)} [${n}+{offset}], {_registers(n)};"
    asm(code, [], *words, address, effects=True)


def store_if(address: Value, size: int, words: Values, left: Value, beyond: int = 0) -> None:
    n = len(words)
    code = (
        f".reg .pred p; setp.gt.s32 p, ${n + 1}, {beyond}; "
        f"@p {_instruction('st', address, size, n)} [${n}], {_registers(n)};"
    )
    asm(code, [], *words, address, left, effects=True)


def words_of(elements: Values, size: int) -> Values:
    """Packs the low `size` bytes of each element, first element lowest."""
    for width, selector in ((1, 0x0040), (2, 0x5410)):
        if size <= width and len(elements) > 1:
            pairs = zip(elements[::2], elements[1::2], strict=True)
            elements = [op("prmt.b32", low, high, constant(selector)) for low, high in pairs]
    return elements
