"""Reductions as programs call them, on views and with `dtype=`, against eager torch."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_reduce_ops

from .cases import DTYPES
from .compare import Times, on_backends, time_case, with_ratios
from .timing import floor_microseconds

_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "channels-last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "heads-first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "cropped": lambda x: torch.nn.functional.pad(x, (1, 1, 1, 1))[..., 1:-1, 1:-1],
    "broadcast": lambda x: x[..., :1].clone().expand(x.shape),
}
_SMALLER_ON_THE_CPU = 8


class Call(NamedTuple):
    op: str
    dtype: str
    shape: tuple[int, ...]
    dim: int | tuple[int, ...] | None = None
    view: str = ""
    to: str | None = None

    def __str__(self) -> str:
        over = "whole" if self.dim is None else f"over {self.dim}"
        parts = (
            self.op,
            self.dtype,
            "x".join(map(str, self.shape)),
            self.view,
            over,
            self.to and f"to {self.to}",
        )
        return " ".join(filter(None, parts))

    def make(self, device: torch.device) -> list[Tensor]:
        values = torch.randn(self.shape, device=device)
        return [_VIEWS[self.view](values > 0 if self.dtype == "bool" else values.to(DTYPES[self.dtype]))]

    def by(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(function, dim=self.dim, **({"dtype": DTYPES[self.to]} if self.to else {}))


_CALLS = [
    Call("sum", "f32", (32, 256, 56, 56), None, "channels-last"),
    Call("sum", "f32", (32, 256, 56, 56), (0, 2, 3), "channels-last"),
    Call("mean", "f16", (256, 2048, 7, 7), (2, 3), "channels-last"),
    Call("mean", "f32", (64, 3, 224, 224), (0, 2, 3)),
    Call("mean", "f32", (64, 3, 224, 224), (1, 2, 3), "cropped"),
    Call("vector_norm", "bf16", (14336, 4096), None, "transposed"),
    Call("vector_norm", "f32", (50257, 768), None, "transposed"),
    Call("vector_norm", "bf16", (4096, 4096)),
    Call("vector_norm", "f32", (65536, 768), -1),
    Call("sum", "f32", (64, 64, 64, 64), (0, 2)),
    Call("sum", "f32", (8192, 4096), 1, "stepped"),
    Call("sum", "bool", (8192, 8192), 1, to="f32"),
    Call("sum", "bool", (8192, 8192)),
    Call("mean", "i64", (4096, 4096), 1, to="f32"),
    Call("mean", "f16", (3705, 697), 0),
    Call("sum", "bf16", (8, 2048, 4096), (0, 1)),
    Call("sum", "bf16", (8, 2048, 4096), -1, to="f32"),
    Call("mean", "bf16", (64, 512, 768), 1),
    Call("sum", "bf16", (8, 32, 2048, 128), -1, "heads-first"),
    Call("amax", "bf16", (8, 32, 2048, 128), (2, 3), "heads-first"),
    Call("sum", "f32", (8192, 8192), None, "broadcast"),
    Call("argmax", "bf16", (256, 128256), -1),
    Call("any", "bool", (64, 1024, 1024), (1, 2), "transposed"),
]


def random_calls(seed: int, count: int = 60) -> Iterator[Call]:
    """Of 1 to 256 MiB."""
    rng = random.Random(seed)
    for _ in range(count):
        dtype, rank = rng.choice(["f32", "f32", "bf16", "f16"]), rng.randint(2, 4)
        elements = 2 ** rng.uniform(20, 28) / DTYPES[dtype].itemsize
        shares = [rng.uniform(1, 3) for _ in range(rank - 1)]
        sizes = [round(elements ** (share / (sum(shares) + 2))) for share in shares]
        sizes = [rng.choice([size, 2 ** round(math.log2(size)), size // 8 * 8 or size]) for size in sizes]
        shape = max(2, round(elements / math.prod(sizes))), *sizes
        dims = tuple(sorted(rng.sample(range(rank), rng.randint(1, rank))))
        view = rng.choice([each for each in _VIEWS if rank > 2 or each != "heads-first"])
        yield Call(rng.choice(["sum", "sum", "mean", "vector_norm", "amax"]), dtype, shape, dims, view)


def _times(title: str, calls: Iterable[Call], backends: Sequence[str], device: torch.device) -> Times:
    times: Times = {}
    for call in calls:
        if device.type == "cpu":
            call = call._replace(shape=(max(2, call.shape[0] // _SMALLER_ON_THE_CPU), *call.shape[1:]))
        torchs = torch.linalg.vector_norm if call.op == "vector_norm" else getattr(torch, call.op)
        contenders = on_backends(call.by(getattr(torch_reduce_ops, call.op)), backends) | {
            "eager": call.by(torchs)
        }
        times |= time_case(str(call), partial(call.make, device), contenders)
        if call.view != "broadcast":  # Its time is not that of its bytes.
            (input,) = call.make(device)
            # What lies between a view's elements is fetched with them.
            moved = input.untyped_storage().nbytes() + contenders["eager"](input).nbytes
            times[str(call)]["floor"] = floor_microseconds(moved, device)
    return with_ratios(times, backends, title)


def everyday_times(backends: Sequence[str], device: torch.device) -> Times:
    return _times("everyday", _CALLS, backends, device)


def layout_times(backends: Sequence[str], device: torch.device, seed: int) -> Times:
    return _times("layouts", random_calls(seed), backends, device)
