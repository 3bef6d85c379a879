"""Compiled functions with a sum inside, under `override_torch` and without it."""

from __future__ import annotations

import itertools
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

import torch_reduce_ops

from .compare import Times, time_case, with_ratios
from .measure import same_bits

_ELEMENTS = 32768 * 4096
_WIDTHS = (128, 2880, 4096)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


_FUNCTIONS = {
    "RMSNorm": _rms_norm,
    "squared error": lambda x, weight: (x.float() - weight).square().sum(-1),
    "normalize": lambda x, _: torch.nn.functional.normalize(x, dim=-1),
}


def _inputs(width: int, device: torch.device) -> list[Tensor]:
    shapes = (_ELEMENTS // width, width), (width,)
    return [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]


def fused_times(device: torch.device) -> Times:
    times: Times = {}
    for (name, function), width in itertools.product(_FUNCTIONS.items(), _WIDTHS):
        case, make = f"{name}, {width}", partial(_inputs, width, device)
        for contender, context in (("ours", torch_reduce_ops.override_torch), ("plain", nullcontext)):
            torch.compiler.reset()
            compiled = torch.compile(function, dynamic=False, fullgraph=True)
            with context():
                times.setdefault(case, {}).update(time_case(case, make, {contender: compiled})[case])
                x, weight = make()
                if contender == "ours" and not same_bits(compiled(x[:3], weight), compiled(x, weight)[:3]):
                    raise RuntimeError(f"{case} depends on the batch")
    return with_ratios(times, ["ours"], "fused")
