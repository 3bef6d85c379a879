"""Compiles and launches a kernel.

Triton's own launcher would compile anew for sizes and strides that are 1 or a multiple of 16, and
takes three times as long to call. Here a variant is exactly what the plan names.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torch_reduce_ops._core.torch_private.eager import current_cuda_stream

from ..gpu import device_info
from .disk_cache import despite_the_cache
from .reducers import INTERPRETED

_POINTER_TYPES = {
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}


class Pointer(NamedTuple):
    dtype: torch.dtype
    alignment: int


class Variant(NamedTuple):
    """A kernel's arguments are its pointers, then 64-bit integers, then the constants."""

    kernel: Any
    pointers: tuple[Pointer, ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    asserts: bool = False  # Whether `tl.device_assert` is compiled in.
    most_registers: int | None = None
    stages: int = 3  # Of a loop's loads, in flight through shared memory.


def float_bits(value: float) -> int:
    """A float32, as one of a kernel's integers."""
    return ctypes.c_int32.from_buffer(ctypes.c_float(value)).value


def build(variant: Variant, architecture: int) -> Any:
    """Triton keeps the result on disk, keyed by the source, its own version and the architecture."""
    names, constants = variant.kernel.arg_names, dict(variant.constants)
    signature = {name: "constexpr" if name in constants else "i64" for name in names}
    signature.update(zip(names, (_POINTER_TYPES[each.dtype] for each in variant.pointers), strict=False))
    hints = {(place,): [["tt.divisibility", each.alignment]] for place, each in enumerate(variant.pointers)}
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


@cache
def _loaded(variant: Variant, architecture: int, device_index: int) -> Any:
    """A compiled kernel belongs to the device that first loads it."""
    shared_bytes = device_info(torch.device("cuda", device_index)).shared_bytes
    return despite_the_cache(lambda: build_to_fit(variant, architecture, shared_bytes), _on_current_device)


class Launch:
    def __init__(self, variant: Variant, programs: int, integers: Sequence[int], architecture: int) -> None:
        self.variant, self.programs, self.architecture = variant, programs, architecture
        constants = dict(variant.constants)
        self._arguments = (
            *integers,
            *(constants[name] for name in variant.kernel.arg_names if name in constants),
        )
        self._run: Any = None

    def __call__(self, first: torch.Tensor, *others: torch.Tensor | None) -> None:
        tensors = first, *others
        if INTERPRETED:
            self._interpret(tensors)
            return
        index = first.get_device()
        if self._run is None:
            self._run = _loaded(self.variant, self.architecture, index)[self.programs, 1, 1]
        self._run(
            *[0 if each is None else each.data_ptr() for each in tensors],
            *self._arguments,
            stream=current_cuda_stream(index),
        )

    def _interpret(self, tensors: Sequence[torch.Tensor | None]) -> None:
        import numpy  # The interpreter runs on it.

        views = (
            torch.empty(1, dtype=pointer.dtype) if each is None else each.detach().view(pointer.dtype)
            for each, pointer in zip(tensors, self.variant.pointers, strict=True)
        )
        with numpy.errstate(all="ignore"):
            self.variant.kernel[(self.programs,)](*views, *self._arguments)
