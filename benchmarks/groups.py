"""Sums of float32 groups, and the scan, against torch and on the CPU NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy
import torch
from torch import Tensor

import torch_reduce_ops

from .compare import Function, Times, on_backends, time_case, with_ratios
from .timing import floor_microseconds

# Rows, width, groups, and the power of a uniform number that gives a row its group.
_GROUPS = [
    (2_000_000, 64, 100_000, 1),
    (65536, 2048, 8192, 1),
    (2**25, 1, 65536, 1),
    (2_000_000, 64, 16, 1),
    (2_000_000, 64, 100_000, 8),
    (2**25, 1, 65536, 8),
]
_SCANS = [((441, 151936), 1), ((65536, 1024), 1), ((2**26,), 0), ((16384, 4096), 0)]
_SMALLER_ON_THE_CPU = 8


def _groups(rows: int, width: int, groups: int, power: int, device: torch.device) -> tuple[Tensor, ...]:
    index = (torch.rand(rows, device=device) ** power * groups).long().clamp(max=groups - 1)
    offsets = torch.searchsorted(index.sort().values, torch.arange(groups + 1, device=device))
    return torch.randn(rows, width, device=device).squeeze(1), index, offsets


def _index_add(deterministic: bool, input: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    torch.use_deterministic_algorithms(deterministic)
    try:
        return input.new_zeros(len(offsets) - 1, *input.shape[1:]).index_add_(0, index, input)
    finally:
        torch.use_deterministic_algorithms(False)


def _add_at(input: Tensor, index: Tensor, offsets: Tensor) -> None:
    totals = numpy.zeros((len(offsets) - 1, *input.shape[1:]), numpy.float32)
    numpy.add.at(totals, index.numpy(), input.numpy())


def _contenders(name: str, backends: Sequence[str], width: int, on_gpu: bool) -> dict[str, Function]:
    if name == "segment_reduce":
        found = on_backends(
            lambda x, _, offsets: torch_reduce_ops.segment_reduce("sum", x, offsets), backends
        )
        found["torch"] = lambda x, _, offsets: torch.segment_reduce(x, "sum", offsets=offsets, unsafe=True)
        if not on_gpu:
            found["numpy"] = lambda x, _, at: numpy.add.reduceat(
                x.numpy(), at[:-1].clamp(max=len(x) - 1).numpy()
            )
        return found
    found = on_backends(
        lambda x, index, at: torch_reduce_ops.group_reduce("sum", x, index, len(at) - 1), backends
    )
    found["torch"] = partial(_index_add, False)
    if on_gpu:
        found["deterministic"] = partial(_index_add, True)
    elif width == 1:  # On rows it takes a hundred times as long.
        found["numpy"] = _add_at
    return found


def group_times(backends: Sequence[str], device: torch.device) -> Times:
    on_gpu = device.type == "cuda"
    found: Times = {}
    smaller = 1 if on_gpu else _SMALLER_ON_THE_CPU
    for name in ("segment_reduce", "group_reduce"):
        times: Times = {}
        for rows, width, groups, power in _GROUPS:
            rows, groups = rows // smaller, max(groups // smaller, 16)
            case = f"{name}, {rows}x{width} to {groups}{', skewed' * (power > 1)}"
            make = partial(_groups, rows, width, groups, power, device)
            times |= time_case(case, make, _contenders(name, backends, width, on_gpu))
            times[case]["floor"] = floor_microseconds(4 * width * (rows + groups), device)
        found |= with_ratios(times, backends, name)
    times = {}
    for (first, *rest), dim in _SCANS:
        shape = first // smaller, *rest
        contenders = on_backends(partial(torch_reduce_ops.cumsum, dim=dim), backends)
        contenders["torch"] = partial(torch.cumsum, dim=dim)
        if not on_gpu:
            contenders["numpy"] = partial(lambda dim, x: x.numpy().cumsum(dim), dim)
        case = f"cumsum, {'x'.join(map(str, shape))} over dim {dim}"
        times |= time_case(
            case, partial(lambda shape: [torch.randn(shape, device=device)], shape), contenders
        )
        times[case]["floor"] = floor_microseconds(8 * torch.Size(shape).numel(), device)
    return found | with_ratios(times, backends, "cumsum")
