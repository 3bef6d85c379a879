"""Seeded random cases, to find the shapes that tuning has missed."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence

_BYTES = 64 << 20
_KINDS = {
    1: ["or u8", "any bool", "sum i8", "amax u8"],
    2: ["sum bf16", "sum f16", "amax bf16", "xor i16"],
    4: ["sum f32", "sum f32", "amax f32", "or i32"],
    8: ["sum f64", "or i64", "amax i64"],
}
_PRIMES = (3, 5, 7, 11, 13, 23, 37, 53, 97, 193, 389, 769, 1543, 6151, 12289, 50021, 393241, 3145739)
_IMAGE_SIDES = (7, 13, 14, 17, 28, 32, 56, 112, 224)
_FEWEST_ROW_BITS, _MOST_ROW_BITS = 3, 18


def _length(rng: random.Random, most_bits: int) -> int:
    """Short lengths have the most kernels between them, so half are drawn from those."""
    bits = rng.uniform(1, rng.choice([min(10, most_bits), most_bits]))
    nearest_prime = min(_PRIMES, key=lambda prime: abs(prime.bit_length() - bits))
    power = 2 ** round(bits)
    return max(2, rng.choice([power, power - 1, power + 1, nearest_prime, int(2**bits)]))


def _shape(rng: random.Random, elements: int) -> str:
    def filling(*sizes: int) -> int:
        rest = elements
        for size in sizes:
            rest = -(-rest // size)
        return rest

    place = rng.choice(["last"] * 4 + ["first", "first", "middle", "middle", "images"])
    if place == "images":
        channels, side = rng.choice([3, 32, 64, 256, 1024]), rng.choice(_IMAGE_SIDES)
        return f"[{filling(channels, side, side)}]x{channels}x[{side}]x[{side}]"
    if place == "middle":
        length, inner = _length(rng, 12), _length(rng, 12)
        return f"{filling(length, inner)}x[{length}]x{inner}"
    length = _length(rng, 27 if place == "last" else 24)
    return f"{filling(length)}x[{length}]" if place == "last" else f"[{length}]x{filling(length)}"


def random_cases(count: int = 300, seed: int = 0) -> list[str]:
    """Reductions of 64 MiB or more."""
    rng = random.Random(seed)
    cases = []
    for _ in range(count):
        width = rng.choice(list(_KINDS))
        shape = _shape(rng, _BYTES // width)
        layouts = ["", "", "", " misaligned"]
        # The padding of a short row is fetched with it, which the floor does not count.
        if int(shape.split("x")[-1].strip("[]")) * width >= 1024 and shape.count("x") < 3:
            layouts.append(" padded")
        cases.append(f"{rng.choice(_KINDS[width])} {shape}{rng.choice(layouts)}")
    return cases


def _row_length(rng: random.Random, bits: float) -> int:
    power, any_length = 2 ** round(bits), int(2**bits)
    length: int = rng.choice([power, power + rng.choice([-1, 1]), any_length, any_length // 8 * 8])
    return min(max(length, 2**_FEWEST_ROW_BITS), 2**_MOST_ROW_BITS)


def _row_shape(rng: random.Random, op: str, length: int) -> str:
    # A norm takes only the last dims, and the classes of a cross-entropy are dim 1.
    others = [] if op.endswith("_norm") else ["middle", "middle" if op == "cross_entropy" else "first"]
    place = rng.choice(["last", "last", *others])
    if place == "middle":
        return f"Mx[{length}]x{_length(rng, min(12, 24 - length.bit_length()))}"
    return f"Mx[{length}]" if place == "last" else f"[{length}]xM"


def random_row_cases(ops: Sequence[str], seed: int, bands: int = 15) -> list[str]:
    """Each operator gets a length from each band of a log scale, so that no seed leaves a range out."""
    rng = random.Random(seed)
    cases = []
    for band, op in itertools.product(range(bands), ops):
        bits = _FEWEST_ROW_BITS + (_MOST_ROW_BITS - _FEWEST_ROW_BITS) * (band + rng.random()) / bands
        dtype = rng.choice(["f32", "f32", "bf16", "bf16", "f16"])
        cases.append(f"{op} {dtype} {_row_shape(rng, op, _row_length(rng, bits))}")
    return cases
