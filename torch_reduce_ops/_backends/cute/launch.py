"""Describes launches of CuTe kernels, without importing the DSL.

A kernel has two sorts of parameters. Its variant is compiled in, so each distinct one costs a compile. Its
arguments are signed 64-bit integers in nested tuples, which are passed at each launch.
"""

from __future__ import annotations

from typing import Any, NamedTuple

Int = Any
"""A Python int while a launch is planned, and an Int64 of the DSL inside the kernel."""


class LaunchConfig(NamedTuple):
    blocks: Int
    block_x: Int
    block_y: Int = 1
    block_z: Int = 1
    shared_bytes: Int = 0


class Launch(NamedTuple):
    """One launch. The kernel is traced from `body(variant, thread, arguments, *three_addresses)`."""

    body: str  # The function as "module:name", so that planning need not import it.
    registers: int  # The most that a thread may use.
    variant: Any
    config: LaunchConfig
    arguments: Any

    @property
    def numbers(self) -> tuple[int, ...]:
        """The config and then the arguments, as the flat tuple that the compiled function takes."""
        return tuple(signed(number, 64) for number in _flatten((self.config, self.arguments)))


def _flatten(value: Any) -> tuple[int, ...]:
    return tuple(n for part in value for n in _flatten(part)) if isinstance(value, tuple) else (value,)


def signed(value: int, bits: int) -> int:
    """Returns the low `bits` bits of `value`, read as a signed number."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half
