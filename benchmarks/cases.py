"""What is measured: a case, its spelling on the command line, and the standard suites."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .sweep import random_cases

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
_SHORT_NAMES = {"or": "bitwise_or_reduce", "and": "bitwise_and_reduce", "xor": "bitwise_xor_reduce"}
_FILLED_BYTES = 256 << 20
SYNTAX = (
    "'OP DTYPE SHAPE [LAYOUT]', such as 'sum bf16 Mx[8]x16'. Reduced dims are in brackets, M fills the "
    "input to 256 MiB, and LAYOUT is misaligned, padded or transposed"
)


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    dims: tuple[int, ...]
    layout: str

    @staticmethod
    def parse(text: str) -> Case:
        size = r"(?:\[(?:M|[1-9]\d*)\]|M|[1-9]\d*)"
        match = re.fullmatch(rf"(\w+) (\w+) ({size}(?:x{size})*)(?: (misaligned|padded|transposed))?", text)
        if (
            not match
            or match[2] not in DTYPES
            or not hasattr(torch.ops.redux, _SHORT_NAMES.get(match[1], match[1]))
        ):
            raise ValueError(f"cannot read the case {text!r}: write {SYNTAX}. Dtypes: {', '.join(DTYPES)}")
        dtype, parts = DTYPES[match[2]], match[3].split("x")
        dims = tuple(dim for dim, part in enumerate(parts) if part.startswith("["))
        if bool(dims) == (match[1] == "add"):
            raise ValueError(f"in {text!r}: a reduction needs a dim in brackets, and add takes none")
        sizes = [part.strip("[]") for part in parts]
        filler = max(1, _FILLED_BYTES // dtype.itemsize // math.prod(int(n) for n in sizes if n != "M"))
        shape = tuple(filler if n == "M" else int(n) for n in sizes)
        return Case(text, _SHORT_NAMES.get(match[1], match[1]), dtype, shape, dims, match[4] or "")

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize * (2 if self.op == "add" else 1)

    def _tensor(self, device: torch.device, offset: int, transposed: bool) -> torch.Tensor:
        shape = self.shape[::-1] if transposed else self.shape
        padded = (*shape[:-1], shape[-1] + 8 * (self.layout == "padded"))
        count = (math.prod(padded) + offset,)
        if self.dtype.is_floating_point:
            flat = torch.randn(count, dtype=self.dtype, device=device)
        elif self.dtype == torch.bool:
            flat = torch.randint(2, count, dtype=self.dtype, device=device)
        else:
            flat = torch.empty(count, dtype=self.dtype, device=device).random_()
        tensor = flat[offset:].view(padded)[..., : shape[-1]]
        return tensor.permute(*reversed(range(len(shape)))) if transposed else tensor

    def inputs(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        misaligned, transposed = self.layout == "misaligned", self.layout == "transposed"
        if self.op == "add":
            return self._tensor(device, misaligned, False), self._tensor(device, 3 * misaligned, transposed)
        return (self._tensor(device, misaligned, transposed),)


_OR_SHAPES = "64x128x[4] 128x256x[8] 256x256x[16] 256x512x[16] 512x1024x[4] 1024x2048x[8] 2048x4096x[16]"
_SUM_SHAPES = (
    "Mx[3] Mx[8] Mx[32] Mx[100] Mx[128] Mx[1024] Mx[4097] Mx[8192] Mx[50257] Mx[1048576] 1x[M] "
    "[M]x8 [M]x1001 [M]x4096 [8]xM Mx[8]x16 Mx[8]x7168"
)


def _each(ops: str, dtypes: str, shapes: str) -> Iterator[str]:
    return (
        f"{op} {dtype} {shape}" for op in ops.split() for dtype in dtypes.split() for shape in shapes.split()
    )


SUITES = {
    "or": [
        *_each("or", "i64", f"{_OR_SHAPES} Mx[1024] 1x[M] [8]xM"),
        *_each("or", "u8", "Mx[8] [M]x4096 Mx[4096]"),
    ],
    "sum": [*_each("sum", "f32 bf16", _SUM_SHAPES)],
    "amax": [*_each("amax", "f32 bf16", _SUM_SHAPES)],
    "other": [
        *_each("sum", "f32", "4x[130000] 32x[4096]"),
        *_each("argmax", "f32", "1x[151936] 16x[151936] 512x[151936]"),
        *_each("any", "bool", "Mx[8] [8]xM Mx[4096]"),
    ],
    "add": [
        *(f"add f16 {side}x{side}" for side in (1024, 2048, 4096, 8192, 16384)),
        "add f16 8192x8192 misaligned",
        "add f16 8192x8192 transposed",
    ],
    "family": [
        *_each(
            "sum mean nansum prod vector_norm any all argmax argmin", "f32 bf16", "Mx[128] Mx[8192] [M]x4096"
        )
    ],
    "sweep": random_cases(seed=7),  # Seed 0 guided the tuning.
    "cpu": [
        *_each("or", "i64", "1024x2048x[8] [8]x2097152 16384x[1024]"),
        *_each("sum", "f32", "4194304x[8] 4096x[8192] [8192]x4096 1x[33554432] 335544x[100] [4194304]x8"),
        *_each("sum", "bf16 f16", "8192x[8192]"),
        *_each("amax argmax", "f32", "4096x[8192]"),
    ],
}
GPU_SUITES = ["or", "sum", "amax", "other", "add"]
