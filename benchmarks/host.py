"""Host time: what a call costs the calling thread, on a tensor too small to matter."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import torch_reduce_ops
from torch_reduce_ops._runtime.plans import PLANS_KEPT

from . import rows
from .cases import ROW_OPS, Case
from .compare import Function, Times, with_ratios
from .timing import host_microseconds


def host_times(backends: Sequence[str], device: torch.device) -> Times:
    """The best of several passes, since the host's speed drifts by a tenth within one."""
    first, *others = (_host_times(backends, device) for _ in range(3 if device.type == "cuda" else 1))
    return {
        call: {name: min(each[call][name] for each in (first, *others)) for name in row}
        for call, row in first.items()
    }


def _host_times(backends: Sequence[str], device: torch.device) -> Times:
    x = torch.randn(4, 8, device=device)
    masks = torch.arange(32, device=device).view(4, 8)
    calls = {
        "torch.ops.redux.sum": lambda: torch.ops.redux.sum(x, [1]),
        "sum": lambda: torch_reduce_ops.sum(x, 1),
        "torch.ops.redux.bitwise_or_reduce": lambda: torch.ops.redux.bitwise_or_reduce(masks, [1]),
        "bitwise_or_reduce": lambda: torch_reduce_ops.bitwise_or_reduce(masks, 1),
        "add": lambda: torch_reduce_ops.add(x, x),
    }
    wanting, out = x.clone().requires_grad_(), x.new_empty(4)
    # There are more of these than plans are kept.
    flat = torch.randn(8 * PLANS_KEPT + 64, device=device)
    ragged = itertools.cycle([flat[: 4 * length].view(4, -1) for length in range(8, 2 * PLANS_KEPT)])
    times = {
        "torch.sum": {"eager": host_microseconds(lambda: torch.sum(x, 1))},
        "torch.sum, with a gradient": {"eager": host_microseconds(lambda: torch.sum(wanting, 1))},
        "torch.sum, of a new shape": {"eager": host_microseconds(lambda: torch.sum(next(ragged), 1))},
        "torch.add": {"eager": host_microseconds(lambda: torch.add(x, x))},
    }
    with torch_reduce_ops.override_torch():
        times["torch.sum, overridden"] = {"eager": host_microseconds(lambda: torch.sum(x, 1))}
        times["torch.sum, overridden, with a gradient"] = {
            "eager": host_microseconds(lambda: torch.sum(wanting, 1))
        }
    times["torch.sum, after the override"] = {"eager": host_microseconds(lambda: torch.sum(x, 1))}
    calls["sum, of a new shape"] = lambda: torch_reduce_ops.sum(next(ragged), 1)
    calls["sum, with a gradient"] = lambda: torch_reduce_ops.sum(wanting, 1)
    calls["sum, with out"] = lambda: torch_reduce_ops.sum(x, 1, out=out)
    for backend in backends:
        with torch_reduce_ops.use_backend(backend):
            for name, call in calls.items():
                times.setdefault(name, {})[backend] = host_microseconds(call)
            with torch.inference_mode():
                times.setdefault("sum, inference mode", {})[backend] = host_microseconds(calls["sum"])
    return times


def row_host_times(backends: Sequence[str], device: torch.device) -> dict[str, dict[str, float]]:
    """By call, then by backend, with each one's ratio to torch's time."""
    times = {}
    for wanting, op in itertools.product((False, True), ROW_OPS):
        case = Case.parse(f"{op} f32 4x[8]")
        inputs = (*case.inputs(device), *case.operands(device))
        for each in inputs:
            each.requires_grad_(wanting and each.is_floating_point())
        ours = partial(rows.with_arguments(case, getattr(torch_reduce_ops, op)), *inputs)
        row = {"eager": host_microseconds(partial(rows.eager(case), *inputs))}
        for backend in backends:
            with torch_reduce_ops.use_backend(backend):
                row[backend] = host_microseconds(ours)
            row[f"{backend} / eager"] = row[backend] / row["eager"]
        times[op + ", with a gradient" * wanting] = row
    return times


def kind_host_times(backends: Sequence[str], device: torch.device) -> Times:
    """Times repeated calls of each kind of operator, with `out=` too, beside the same call of torch's."""
    redux, functional = torch_reduce_ops, torch.nn.functional
    x, row = torch.randn(4, 8, device=device), torch.empty(4, device=device)
    like_x, square = torch.empty_like(x), x.new_empty(4, 4)
    heads = torch.randn(1, 2, 4, 16, device=device, dtype=torch.bfloat16 if device.type == "cuda" else None)
    mask = torch.ones(4, 4, dtype=torch.bool, device=device)
    offsets, index = torch.tensor([0, 1, 4], device=device), torch.tensor([1, 0, 1, 1], device=device)

    def both(name: str, *args: Any, **kwargs: Any) -> tuple[Function, Function]:
        namesake = getattr(torch, name, None) or getattr(functional, name)
        return partial(getattr(redux, name), *args, **kwargs), partial(namesake, *args, **kwargs)

    calls: dict[str, tuple[Function, Function]] = {
        "add": both("add", x, x),
        "add, with out": both("add", x, x, out=like_x),
        "sum": both("sum", x, 1),
        "sum, with out": both("sum", x, 1, out=row),
        "softmax": both("softmax", x, 1),
        "softmax, with out": both("softmax", x, 1, out=like_x),
        "cumsum": both("cumsum", x, 1),
        "cumsum, with out": both("cumsum", x, 1, out=like_x),
        "matmul, with out": both("matmul", x, x.T, out=square),
        "linear": both("linear", heads, heads[0, 0]),
        "attention": both("scaled_dot_product_attention", heads, heads, heads),
        "attention, masked": both("scaled_dot_product_attention", heads, heads, heads, mask),
        "segment_reduce": (
            partial(redux.segment_reduce, "sum", x, offsets),
            partial(torch.segment_reduce, x, "sum", offsets=offsets, unsafe=True),
        ),
        "group_reduce": (
            partial(redux.group_reduce, "sum", x, index, 2),
            lambda: x.new_zeros(2, 8).index_add_(0, index, x),
        ),
    }
    times = {}
    for name, (ours, theirs) in calls.items():
        times[name] = {"torch": host_microseconds(theirs)}
        for backend in backends:
            with redux.use_backend(backend):
                times[name][backend] = host_microseconds(ours)
    return with_ratios(times, backends, "host")
