"""What the plans and the kernels agree on. A variant is compiled; everything else is an argument."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..gpu import divisor

Int = Any
"""An int in a plan, and the DSL's integer in a kernel."""


class SignedDivisor(NamedTuple):
    """What `gpu.divisor` gives, with `magic` as the signed number of the same bits."""

    value: Int
    magic: Int
    shift: Int

    @staticmethod
    def of(value: int) -> SignedDivisor:
        _, magic, shift = divisor(value)
        return SignedDivisor(value, signed(magic, 64), shift)


class LaunchConfig(NamedTuple):
    blocks: Int
    block_x: Int
    block_y: Int = 1
    block_z: Int = 1
    shared_bytes: Int = 0


class Launch(NamedTuple):
    """`body(variant, thread, arguments, three addresses)` is traced into the kernel."""

    body: str  # As "module:function", so that planning does not import the DSL.
    registers: int  # The most for a thread.
    variant: Any
    config: LaunchConfig
    arguments: Any

    @property
    def numbers(self) -> tuple[int, ...]:
        return _flatten((self.config, self.arguments))


class Launches(NamedTuple):
    name: str
    launches: list[Launch]
    scratch_bytes: int = 0


def _flatten(value: Any) -> tuple[int, ...]:
    return tuple(n for part in value for n in _flatten(part)) if isinstance(value, tuple) else (value,)


def signed(value: int, bits: int) -> int:
    """The low bits of `value`, as a signed number."""
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half
