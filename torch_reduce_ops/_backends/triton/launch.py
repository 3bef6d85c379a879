"""Compiles and launches Triton kernels.

This replaces Triton's own `kernel[grid](...)`, which compiles anew whenever a size or a stride becomes 1 or a
multiple of 16, and takes three times as long to call. Here a plan names exactly the Variant to compile.

As in Triton's own documentation, a "program" in this file is one thread block.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_reduce_ops._core.geometry import VECTOR_BYTES
from torch_reduce_ops._core.torch_private.eager import current_cuda_stream

from ..gpu import WARP, device_info
from ..waiting import announcing_a_long_wait
from .disk_cache import despite_the_cache
from .reducers import INTERPRETED

_TYPES = {
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
# The C++ runtime knows how Triton up to 3.9 lays out a kernel's arguments. With a later version, every launch
# goes through Triton's own launcher.
_ARGUMENTS_ARE_KNOWN = [*map(int, triton.__version__.split(".")[:2])] <= [3, 9]


class Pointer(NamedTuple):
    """A kernel's tensor argument."""

    dtype: torch.dtype
    alignment: int  # The compiler may assume that the address is a multiple of this many bytes.


class Tiled(NamedTuple):
    """A kernel's tensor argument that is passed as a descriptor for TMA, the copy engine of sm_90.

    TMA moves one tile of shape `block` at a time.
    """

    dtype: torch.dtype
    block: tuple[int, ...]


Layout = tuple[list[int], list[int]]
"""A Tiled tensor's shape and strides."""


def tma_layout(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Layout | None:
    """Returns the shape and strides for a TMA descriptor, or None if TMA does not support these strides.

    The last dim must be contiguous. Other strides must be positive multiples of 16 bytes, below 2^40 bytes.
    """
    vector, limit = VECTOR_BYTES // dtype.itemsize, (1 << 40) // dtype.itemsize
    # A dim of one element may have any stride, so it is given one that TMA takes.
    outer = [stride if size > 1 else vector for size, stride in zip(shape[:-1], strides[:-1], strict=True)]
    rows_are_dense = shape[-1] <= 1 or strides[-1] == 1
    fits = rows_are_dense and all(0 < stride < limit and stride % vector == 0 for stride in outer)
    return ([*shape], [*outer, 1]) if fits else None


class Variant(NamedTuple):
    """What is compiled into a kernel, whose parameters are pointers, integers and then constants."""

    kernel: Any
    pointers: tuple[Pointer | Tiled, ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    asserts: bool = False  # Whether `tl.device_assert` is compiled in.
    most_registers: int | None = None
    stages: int = 3  # How many of a loop's loads are in flight through shared memory.
    # The type of each parameter before the constants: "pointer", "i64", "i32", or a named tuple of types.
    # By default no parameter is a tuple, and every integer has 64 bits.
    parameters: tuple[Any, ...] = ()


def _leaves(types: Iterable[Any], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], str]]:
    """Yields each type inside nested tuples, after the indices that lead to it."""
    for position, member in enumerate(types):
        if isinstance(member, tuple):
            yield from _leaves(member, (*path, position))
        else:
            yield (*path, position), member


def _grouped(variant: Variant, values: Iterable[Any]) -> list[Any]:
    """Groups a flat list of values as the kernel's parameters are grouped. Any further ones stay single."""
    remaining = iter(values)

    def take(member: Any) -> Any:
        return member._make(map(take, member)) if isinstance(member, tuple) else next(remaining)  # type: ignore[attr-defined]

    return [*map(take, variant.parameters), *remaining]


def float_bits(value: float) -> int:
    """Returns the bits of a float32, to pass as one of a kernel's integers."""
    return ctypes.c_int32.from_buffer(ctypes.c_float(value)).value


def double_bits(value: float) -> int:
    """Returns the bits of a float64, to pass as one of a kernel's integers."""
    return ctypes.c_int64.from_buffer(ctypes.c_double(value)).value


def build(variant: Variant, architecture: int) -> Any:
    """Compiles a variant. Triton caches it on disk, by the source, its own version and the architecture."""
    names, constants = variant.kernel.arg_names, dict(variant.constants)
    leaves = list(_leaves(variant.parameters or ["i64"] * (len(names) - len(constants))))
    types, hints = [type_name for _, type_name in leaves], {}
    for position, pointer in enumerate(variant.pointers):
        if isinstance(pointer, Tiled):
            types[position] = f"tensordesc<{_TYPES[pointer.dtype]}{list(pointer.block)}>"
        else:
            types[position] = f"*{_TYPES[pointer.dtype]}"
            hints[leaves[position][0]] = [["tt.divisibility", pointer.alignment]]
    signature = dict(zip(names, [*_grouped(variant, types), *["constexpr"] * len(constants)], strict=True))
    # Fusion is off, since a fused multiply-add would change the bits of a norm.
    options = {"num_warps": variant.warps, "enable_fp_fusion": False, "num_stages": variant.stages}
    options["launch_pdl"] = constants.get("PDL", False)
    if variant.most_registers:
        options["maxnreg"] = variant.most_registers
    if variant.asserts:
        options |= {"debug": True, "sanitize_overflow": False}
    source = ASTSource(variant.kernel, signature, constants, hints)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options)


def build_to_fit(variant: Variant, architecture: int, shared_bytes: int) -> Any:
    """Compiles a variant with as many stages as fit in shared memory, which only the compiler knows."""
    kernel = build(variant, architecture)
    if kernel.metadata.shared <= shared_bytes or variant.stages == 1:
        return kernel
    return build_to_fit(variant._replace(stages=variant.stages - 1), architecture, shared_bytes)


def _compile_into_the_cache(variant: Variant, architecture: int, shared_bytes: int) -> None:
    """Does the slow part of `_load`, which needs no device. If it fails, `_load` meets the same error."""
    kernel = build_to_fit(variant, architecture, shared_bytes)
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


def _on_current_device(kernel: Any) -> Any:
    # Indexing runs nothing. It loads the kernel and builds its launcher, which is cached too.
    kernel[1, 1, 1]
    return kernel


_loaded_kernels: dict[tuple[Variant, int], Any] = {}  # By the variant and the device's index.


def _load(variant: Variant, architecture: int, device_index: int) -> Any:
    """Returns the variant's kernel, compiled and loaded on the current device."""
    key = variant, device_index
    if key not in _loaded_kernels:
        shared_bytes = device_info(torch.device("cuda", device_index)).shared_bytes
        with announcing_a_long_wait():
            kernel = despite_the_cache(
                partial(build_to_fit, variant, architecture, shared_bytes), _on_current_device
            )
        _loaded_kernels.setdefault(key, kernel)  # Threads may race to load it, and the first one counts.
    return _loaded_kernels[key]


def compile_side_by_side(actions: Iterable[object], device: torch.device) -> None:
    """Compiles the kernels that some steps will need, each on a thread of its own."""
    launches = {action.variant: action for action in actions if isinstance(action, Launch)}
    missing = [
        launch for variant, launch in launches.items() if (variant, device.index) not in _loaded_kernels
    ]
    if missing and device.type == "cuda":
        shared_bytes = device_info(device).shared_bytes
        # A pool refuses work once the main thread has ended. Each launch then compiles its own kernel.
        with suppress(RuntimeError), announcing_a_long_wait(), ThreadPoolExecutor() as pool:
            pool.submit(lambda: triton.runtime.driver.active)  # Its first use compiles Triton's own helpers.
            for launch in missing:
                pool.submit(_compile_into_the_cache, launch.variant, launch.architecture, shared_bytes)


class Launch:
    """A KernelLaunch (`_core/program.py`) of a Triton kernel, on a grid of `programs`.

    It is called with a tensor for each of the variant's pointers. The Tiled ones come first, and `layouts`
    has one entry for each of those. The kernel is compiled at the first call. That happens even if there are
    no programs, so a plan can prepare a kernel that only later calls will need.
    """

    def __init__(
        self,
        variant: Variant,
        programs: int,
        integers: Sequence[int],
        architecture: int,
        layouts: Sequence[Layout] = (),
    ) -> None:
        if programs >= 1 << 31:
            raise RuntimeError(
                f"this call needs {programs} blocks, and a GPU launches fewer than 2^31: split it"
            )
        self.variant, self.programs, self.architecture = variant, programs, architecture
        self.integers, self.layouts = integers, layouts
        constants = dict(variant.constants)
        self._arguments = (
            *integers,
            *(constants[name] for name in variant.kernel.arg_names if name in constants),
        )
        self._kernel: Any = None
        self._run: Any = None

    def packed(self) -> tuple[int, bytes] | None:
        """Returns (launcher, parameters), with which C++ can repeat this launch, or None if it cannot.

        The launch must have run once, so that its kernel is loaded. The launcher is 0, which selects
        csrc/runtime/triton.cpp, and the parameters are the 64-bit words which that file reads.
        """
        if INTERPRETED or not _ARGUMENTS_ARE_KNOWN:
            return None
        metadata, uses_pdl = self._kernel.metadata, dict(self.variant.constants).get("PDL", False)
        words = [self._kernel.function, self.programs, metadata.num_warps * WARP, metadata.shared, uses_pdl]
        words += len(self.variant.pointers), len(self.layouts)
        for (shape, strides), tiling in zip(self.layouts, metadata.tensordesc_meta or (), strict=True):
            words += (
                tiling["swizzle"],
                tiling["elem_size"],
                len(shape),
                *tiling["block_size"],
                *shape,
                *strides,
            )
        words += self.integers
        return 0, struct.pack(f"={len(words)}q", *words)

    def _descriptors(self, tensors: Sequence[Any]) -> list[Any]:
        tiled: Any = zip(tensors, self.layouts, self.variant.pointers, strict=False)
        return [TensorDescriptor(tensor, *layout, list(pointer.block)) for tensor, layout, pointer in tiled]

    def __call__(self, first: torch.Tensor, *others: torch.Tensor | None) -> None:
        tensors = first, *others
        if INTERPRETED:
            self._interpret(tensors)
            return
        index = first.get_device()
        if self._run is None:
            self._kernel = _load(self.variant, self.architecture, index)
            self._run = self._kernel[self.programs, 1, 1]
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if self.layouts:
            torch.cuda.set_device(index)  # Descriptors need a context, which a new thread lacks.
            pointers[: len(self.layouts)] = self._descriptors(tensors)
        if self.programs:
            self._run(
                *_grouped(self.variant, (*pointers, *self._arguments)), stream=current_cuda_stream(index)
            )

    def _interpret(self, tensors: Sequence[torch.Tensor | None]) -> None:
        import numpy  # The interpreter runs on it.

        views = [
            torch.empty(1, dtype=pointer.dtype) if tensor is None else tensor.detach().view(pointer.dtype)
            for tensor, pointer in zip(tensors, self.variant.pointers, strict=True)
        ]
        views[: len(self.layouts)] = self._descriptors(views)
        # The interpreter has no programmatic dependent launch, so the constant PDL is turned off.
        constants = {name: name != "PDL" and value for name, value in self.variant.constants}
        with numpy.errstate(all="ignore"):
            self.variant.kernel[(self.programs,)](
                *_grouped(self.variant, (*views, *self.integers)), **constants
            )
