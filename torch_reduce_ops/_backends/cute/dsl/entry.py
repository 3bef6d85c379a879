"""The one host function and kernel that every family is traced into."""

import pkgutil
from collections.abc import Iterator
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from torch_reduce_ops._backends.gpu import has_pdl

from ..launch import Launch
from .thread import Thread

_REGISTER_FILE = 1 << 16


def _like(example: Any, numbers: Iterator[Any]) -> Any:
    """The nested tuples of `example`, filled with `numbers`."""
    if not isinstance(example, tuple):
        return next(numbers)
    parts = [_like(part, numbers) for part in example]
    return tuple(parts) if type(example) is tuple else type(example)(*parts)


@cute.kernel(preprocess=False)
def redux(body: cutlass.Constexpr, numbers: tuple, first: Int64, second: Int64, out: Int64) -> None:  # type: ignore[type-arg]
    body(numbers, first, second, out)


def compile_launch(launch: Launch, architecture: int, options: str = "") -> Any:
    """Only the launch's variant is compiled in. Needs no GPU."""
    pdl, family = has_pdl(architecture), pkgutil.resolve_name(launch.body)

    def body(numbers: tuple[Any, ...], *addresses: Any) -> None:
        family(launch.variant, Thread(pdl), _like(launch.arguments, iter(numbers)), *addresses)

    body.__name__ = body.__qualname__ = family.__name__  # Profilers show it.

    @cute.jit(preprocess=False)
    def host(numbers, first: Int64, second: Int64, out: Int64, stream) -> None:  # type: ignore[no-untyped-def]
        blocks, *block, shared_bytes = map(Int32, numbers[: len(launch.config)])
        redux(body, numbers[len(launch.config) :], first, second, out).launch(
            grid=[blocks, 1, 1],
            block=block,
            smem=shared_bytes,
            stream=stream,
            use_pdl=pdl,
            # Left to choose its own occupancy, ptxas waits for one load before it issues the next. The
            # DSL needs a GPU to compile for more than one block, so the block's size caps the registers.
            min_blocks_per_mp=1,
            max_number_threads=[_REGISTER_FILE // launch.registers, 1, 1],
        )

    return cute.compile(
        host,
        tuple(Int64(0) for _ in launch.numbers),
        *(Int64(0) for _ in range(3)),
        cute.runtime.make_fake_stream(),
        options=f"--enable-tvm-ffi --gpu-arch sm_{architecture}{'a' * (architecture >= 90)} {options}",
    )


def load(path: str, symbol: str) -> Any:
    return cute.runtime.load_module(path, enable_tvm_ffi=True)[symbol]
