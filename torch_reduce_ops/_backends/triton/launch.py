"""Compiles and launches a kernel.

Triton's own launcher would compile anew for sizes and strides that are 1 or a multiple of 16, and
takes three times as long to call. Here a variant is exactly what the plan names.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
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
_MOST_TILED, _HIGHEST_RANK = 3, 4
# A later Triton might lay out a kernel's arguments otherwise, so it launches its kernels itself.
_ARGUMENTS_ARE_KNOWN = [*map(int, triton.__version__.split(".")[:2])] <= [3, 9]


class Pointer(NamedTuple):
    dtype: torch.dtype
    alignment: int


class Tiled(NamedTuple):
    """In place of a Pointer: a tensor that TMA, the copy engine of sm_90, moves a block at a time."""

    dtype: torch.dtype
    block: tuple[int, ...]


Layout = tuple[list[int], list[int]]
"""A Tiled tensor's shape and strides."""


def tma_layout(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Layout | None:
    """None if TMA cannot walk these strides. A dim of one element goes with any."""
    vector, limit = VECTOR_BYTES // dtype.itemsize, (1 << 40) // dtype.itemsize
    *outer, last = (stride if size > 1 else None for size, stride in zip(shape, strides, strict=True))
    steps = [vector if each is None else each for each in outer]
    fits = last in (1, None) and all(0 < each < limit and each % vector == 0 for each in steps)
    return ([*shape], [*steps, 1]) if fits else None


class Variant(NamedTuple):
    """A kernel's arguments are its pointers, then 64-bit integers, then the constants."""

    kernel: Any
    pointers: tuple[Pointer | Tiled, ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    asserts: bool = False  # Whether `tl.device_assert` is compiled in.
    most_registers: int | None = None
    stages: int = 3  # Of a loop's loads, in flight through shared memory.


def float_bits(value: float) -> int:
    """A float32, as one of a kernel's integers."""
    return ctypes.c_int32.from_buffer(ctypes.c_float(value)).value


def double_bits(value: float) -> int:
    """A float64, as one of a kernel's integers."""
    return ctypes.c_int64.from_buffer(ctypes.c_double(value)).value


def build(variant: Variant, architecture: int) -> Any:
    """Triton keeps the result on disk, keyed by the source, its own version and the architecture."""
    names, constants = variant.kernel.arg_names, dict(variant.constants)
    signature = {name: "constexpr" if name in constants else "i64" for name in names}
    hints = {}
    for place, each in enumerate(variant.pointers):
        if isinstance(each, Tiled):
            signature[names[place]] = f"tensordesc<{_TYPES[each.dtype]}{list(each.block)}>"
        else:
            signature[names[place]] = f"*{_TYPES[each.dtype]}"
            hints[place,] = [["tt.divisibility", each.alignment]]
    # A fused multiply-add would change the bits of a norm.
    options = {"num_warps": variant.warps, "enable_fp_fusion": False, "num_stages": variant.stages}
    options["launch_pdl"] = constants.get("PDL", False)
    if variant.most_registers:
        options["maxnreg"] = variant.most_registers
    if variant.asserts:
        options |= {"debug": True, "sanitize_overflow": False}
    source = ASTSource(variant.kernel, signature, constants, hints)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options)


def build_to_fit(variant: Variant, architecture: int, shared_bytes: int) -> Any:
    """With fewer stages if need be. Only the compiler knows how much shared memory a kernel takes."""
    kernel = build(variant, architecture)
    if kernel.metadata.shared <= shared_bytes or variant.stages == 1:
        return kernel
    return build_to_fit(variant._replace(stages=variant.stages - 1), architecture, shared_bytes)


def _on_current_device(kernel: Any) -> Any:
    kernel[1, 1, 1]  # Builds its launcher, which is cached on disk too.
    return kernel


class _Loaded:
    """A variant on one device. `words` tell the shortcut of it: `Loaded` in csrc/shortcut/triton.cpp."""

    def __init__(self) -> None:
        self.words = (ctypes.c_int64 * (3 + _MOST_TILED * (2 + _HIGHEST_RANK)))()
        self._kernels: list[Any] = []  # Threads may race to load one. The first counts.

    def kernel(self, variant: Variant, architecture: int, device_index: int) -> Any:
        if not self._kernels:
            shared_bytes = device_info(torch.device("cuda", device_index)).shared_bytes
            build = partial(build_to_fit, variant, architecture, shared_bytes)
            self._kernels.append(despite_the_cache(build, _on_current_device))
            if _ARGUMENTS_ARE_KNOWN:
                self._publish(self._kernels[0])
        return self._kernels[0]

    def _publish(self, kernel: Any) -> None:
        words = [kernel.metadata.num_warps * WARP, kernel.metadata.shared]
        for each in kernel.metadata.tensordesc_meta or ():
            words += each["swizzle"], each["elem_size"], *[*each["block_size"][::-1], 0, 0][:_HIGHEST_RANK]
        self.words[1 : 1 + len(words)] = words
        self.words[0] = kernel.function


_LOADED: dict[tuple[Variant, int], _Loaded] = {}


class Launch:
    """`layouts` has one for each Tiled tensor. Those come first among the pointers."""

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
        self.integers, self.layouts, constants = integers, layouts, dict(variant.constants)
        self._arguments = (
            *integers,
            *(constants[name] for name in variant.kernel.arg_names if name in constants),
        )
        self._run: Any = None

    def _loaded(self, device_index: int) -> _Loaded:
        key = self.variant, device_index
        return _LOADED.get(key) or _LOADED.setdefault(key, _Loaded())

    def packed(self, device_index: int, pointers: Sequence[tuple[int, int]]) -> bytes:
        """For the shortcut. Each pointer is one of its buffers, or -1, and an offset in bytes."""
        pdl = dict(self.variant.constants).get("PDL", False)
        words = [ctypes.addressof(self._loaded(device_index).words), self.programs, pdl, len(pointers)]
        for place, pointer in enumerate(pointers):
            shape, strides = self.layouts[place] if place < len(self.layouts) else ([], [])
            words += *pointer, len(shape), *shape, *strides
        words += self.integers
        return struct.pack(f"={len(words)}q", *words)

    def _descriptors(self, tensors: Sequence[Any]) -> list[Any]:
        tiled: Any = zip(tensors, self.layouts, self.variant.pointers, strict=False)
        return [TensorDescriptor(tensor, *layout, list(each.block)) for tensor, layout, each in tiled]

    def __call__(self, first: torch.Tensor, *others: torch.Tensor | None) -> None:
        tensors = first, *others
        if INTERPRETED:
            self._interpret(tensors)
            return
        index = first.get_device()
        if self._run is None:
            kernel = self._loaded(index).kernel(self.variant, self.architecture, index)
            self._run = kernel[self.programs, 1, 1]
        pointers = [0 if each is None else each.data_ptr() for each in tensors]
        if self.layouts:
            torch.cuda.set_device(index)  # Descriptors need a context, which a new thread lacks.
            pointers[: len(self.layouts)] = self._descriptors(tensors)
        self._run(*pointers, *self._arguments, stream=current_cuda_stream(index))

    def _interpret(self, tensors: Sequence[torch.Tensor | None]) -> None:
        import numpy  # The interpreter runs on it.

        views = [
            torch.empty(1, dtype=pointer.dtype) if each is None else each.detach().view(pointer.dtype)
            for each, pointer in zip(tensors, self.variant.pointers, strict=True)
        ]
        views[: len(self.layouts)] = self._descriptors(views)
        constants = {name: name != "PDL" and value for name, value in self.variant.constants}
        with numpy.errstate(all="ignore"):
            self.variant.kernel[(self.programs,)](*views, *self.integers, **constants)
