"""What is measured: a case, its spelling on the command line, and the standard suites."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from .sweep import random_cases, random_row_cases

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
NORMS = ("rms_norm", "layer_norm")
ROW_OPS = ("softmax", "log_softmax", "logsumexp", "cross_entropy", "var", "std", *NORMS)
FILLED_MIB = 256
SYNTAX = (
    "'OP DTYPE SHAPE [LAYOUT] [backward]', such as 'sum bf16 Mx[8]x16'. Reduced dims are in brackets, M "
    f"fills the input to {FILLED_MIB} MiB, and LAYOUT is misaligned, padded or transposed"
)


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    dims: tuple[int, ...]
    layout: str
    backward: bool

    @staticmethod
    def parse(text: str, filled_mib: float = FILLED_MIB) -> Case:
        size = r"(?:\[(?:M|[1-9]\d*)\]|M|[1-9]\d*)"
        layout = "misaligned|padded|transposed"
        match = re.fullmatch(rf"(\w+) (\w+) ({size}(?:x{size})*)(?: ({layout}))?( backward)?", text)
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
        elements = int(filled_mib * 2**20) // dtype.itemsize
        filler = max(1, elements // math.prod(int(n) for n in sizes if n != "M"))
        shape = tuple(filler if n == "M" else int(n) for n in sizes)
        op = _SHORT_NAMES.get(match[1], match[1])
        case = Case(text, op, dtype, shape, dims, match[4] or "", bool(match[5]))
        if fault := case._fault():
            raise ValueError(f"in {text!r}: {fault}")
        return case

    def _fault(self) -> str | None:
        if self.op not in ROW_OPS:
            return "only a row operator's backward is timed" if self.backward else None
        if not self.dtype.is_floating_point:
            return "a row operator takes floats"
        if self.op in NORMS and self.dims[0] + len(self.dims) != len(self.shape):
            return "a norm takes the last dims"
        if self.op == "cross_entropy" and self.dims != (1,):
            return "the classes are dim 1"
        return "a softmax takes one dim" if self.op.endswith("softmax") and len(self.dims) > 1 else None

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

    def operands(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """What follows the inputs, and does not rotate: targets, or a weight and a bias."""
        if self.op == "cross_entropy":
            return (torch.randint(self.shape[1], (self.shape[0], *self.shape[2:]), device=device),)
        count = {"rms_norm": 1, "layer_norm": 2}.get(self.op, 0)
        shape = [self.shape[dim] for dim in self.dims]
        return tuple(torch.randn(shape, dtype=self.dtype, device=device) for _ in range(count))


_OR_SHAPES = "64x128x[4] 128x256x[8] 256x256x[16] 256x512x[16] 512x1024x[4] 1024x2048x[8] 2048x4096x[16]"
_SUM_SHAPES = (
    "Mx[3] Mx[8] Mx[32] Mx[100] Mx[128] Mx[1024] Mx[4097] Mx[8192] Mx[50257] Mx[1048576] 1x[M] "
    "[M]x8 [M]x1001 [M]x4096 [8]xM Mx[8]x16 Mx[8]x7168"
)
_ROW_CASES = [
    *(f"softmax {row}" for row in ("bf16 Mx[4096]", "f32 Mx[131072]", "bf16 Mx[50257]")),
    "log_softmax bf16 Mx[151936]",
    "logsumexp bf16 Mx[4096]",
    "cross_entropy bf16 Mx[128256]",
    "rms_norm bf16 Mx[128]",
    "rms_norm bf16 Mx[4096]",
    "layer_norm bf16 Mx[768]",
    "var f32 Mx[4096]",
]
_FEW_ROWS = "1x[4096] 8x[4096] 64x[4096] 1x[151936] 8x[151936] 64x[151936]"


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
    "rows": _ROW_CASES,
    "rows-backward": [f"{case} backward" for case in _ROW_CASES],
    "rows-few": [*_each(" ".join(ROW_OPS), "bf16", _FEW_ROWS)],
    "cpu": [
        *_each("or", "i64", "1024x2048x[8] [8]x2097152 16384x[1024]"),
        *_each("sum", "f32", "4194304x[8] 4096x[8192] [8192]x4096 1x[33554432] 335544x[100] [4194304]x8"),
        *_each("sum", "bf16 f16", "8192x[8192]"),
        *_each("amax argmax", "f32", "4096x[8192]"),
    ],
}
SWEEPS: dict[str, Callable[[int], list[str]]] = {
    "sweep": lambda seed: random_cases(seed=seed),
    "rows-sweep": lambda seed: random_row_cases(ROW_OPS, seed),
}
GPU_SUITES = ["or", "sum", "amax", "other", "add"]
