"""Compiles a Launch (../launch.py), by wrapping its body in a kernel and the kernel in a host function."""

import pkgutil
from collections.abc import Iterator
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from torch_reduce_ops._backends.gpu import has_pdl

from ..launch import Launch
from .thread import Thread

_REGISTERS_PER_MULTIPROCESSOR = 1 << 16


def _unflatten(example: Any, numbers: Iterator[Any]) -> Any:
    """Returns nested tuples like those of `example`, filled with `numbers`."""
    if not isinstance(example, tuple):
        return next(numbers)
    parts = [_unflatten(part, numbers) for part in example]
    return tuple(parts) if type(example) is tuple else type(example)(*parts)


@cute.kernel(preprocess=False)
def redux(body: cutlass.Constexpr, numbers: tuple, first: Int64, second: Int64, out: Int64) -> None:  # type: ignore[type-arg]
    """The one kernel, into which each body is traced. Its name is the start of what profilers show."""
    body(numbers, first, second, out)


def compile_launch(launch: Launch, architecture: int, options: str = "") -> Any:
    """Returns a function of the launch's `numbers`, three addresses and a stream. Compiling needs no GPU.

    Only the launch's variant is compiled in, so the function serves any other config and arguments too.
    """
    pdl, kernel = has_pdl(architecture), pkgutil.resolve_name(launch.body)

    def body(numbers: tuple[Any, ...], *addresses: Any) -> None:
        kernel(launch.variant, Thread(pdl), _unflatten(launch.arguments, iter(numbers)), *addresses)

    body.__name__ = body.__qualname__ = kernel.__name__  # Profilers show this name.

    @cute.jit(preprocess=False)
    def host(numbers, first: Int64, second: Int64, out: Int64, stream) -> None:  # type: ignore[no-untyped-def]
        blocks, *block, shared_bytes = map(Int32, numbers[: len(launch.config)])
        redux(body, numbers[len(launch.config) :], first, second, out).launch(
            grid=[blocks, 1, 1],
            block=block,
            smem=shared_bytes,
            stream=stream,
            use_pdl=pdl,
            # If ptxas chooses the occupancy, it saves registers by waiting for each load before it issues the
            # next. The DSL needs a GPU to compile with `min_blocks_per_mp` above 1. So the limit on registers
            # is stated as the size of a single block that would use all of a multiprocessor's registers.
            min_blocks_per_mp=1,
            max_number_threads=[_REGISTERS_PER_MULTIPROCESSOR // launch.registers, 1, 1],
        )

    target = f"sm_{architecture}a" if architecture >= 90 else f"sm_{architecture}"
    return cute.compile(
        host,
        tuple(Int64(0) for _ in launch.numbers),
        *(Int64(0) for _ in range(3)),
        cute.runtime.make_fake_stream(),
        options=f"--enable-tvm-ffi --gpu-arch {target} {options}",
    )


def load(path: str, symbol: str) -> Any:
    """Returns a compiled function from the object file that it was exported to."""
    return cute.runtime.load_module(path, enable_tvm_ffi=True)[symbol]
