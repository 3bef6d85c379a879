"""The one host function and kernel that every family is traced into."""

from collections.abc import Callable, Iterator
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from ...gpu import can_overlap
from ..launch import AddTiles, AddUnits, Columns, Fold, Launch, LongRows, ShortRows, TinyRows, Variant
from .add import add_tiles, add_units
from .columns import columns
from .fold import fold
from .long_rows import long_rows
from .short_rows import short_rows, tiny_rows
from .thread import Thread

_REGISTER_FILE = 1 << 16
_FAMILIES: dict[type, Callable[..., None]] = {
    TinyRows: tiny_rows,
    ShortRows: short_rows,
    LongRows: long_rows,
    Columns: columns,
    Fold: fold,
    AddUnits: add_units,
    AddTiles: add_tiles,
}


def _most_registers(variant: Variant) -> int:
    if isinstance(variant, Columns):
        return 256 if variant.recipe.indexed else 128
    return 128 if isinstance(variant, Fold | AddTiles) else 64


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
    overlaps, family = can_overlap(architecture), _FAMILIES[type(launch.variant)]

    def body(numbers: tuple[Any, ...], *addresses: Any) -> None:
        family(launch.variant, Thread(overlaps), _like(launch.arguments, iter(numbers)), *addresses)

    body.__name__ = body.__qualname__ = family.__name__  # Profilers show it.

    @cute.jit(preprocess=False)
    def host(numbers, first: Int64, second: Int64, out: Int64, stream) -> None:  # type: ignore[no-untyped-def]
        blocks, *block, shared_bytes = map(Int32, numbers[: len(launch.shape)])
        redux(body, numbers[len(launch.shape) :], first, second, out).launch(
            grid=[blocks, 1, 1],
            block=block,
            smem=shared_bytes,
            stream=stream,
            use_pdl=overlaps,
            # Left to choose its own occupancy, ptxas waits for one load before it issues the next. The
            # DSL needs a GPU to compile for more than one block, so the block's size caps the registers.
            min_blocks_per_mp=1,
            max_number_threads=[_REGISTER_FILE // _most_registers(launch.variant), 1, 1],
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
