"""The row operators, forward and backward, beside the floor, eager torch and torch.compile."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_reduce_ops

from .cases import DTYPES
from .measure import same_bits
from .timing import cpu_microseconds, floor_microseconds, gpu_microseconds

_CASES = (
    "softmax bf16 4096, softmax f32 131072, softmax bf16 50257, log_softmax bf16 151936, "
    "logsumexp bf16 4096, cross_entropy bf16 128256, rms_norm bf16 128, rms_norm bf16 4096, "
    "layer_norm bf16 768, var f32 4096"
)


def _function(op: str, space: Any, like: Tensor) -> tuple[Callable[[Tensor], Tensor], list[Tensor]]:
    """Of the input alone, and the parameters that have gradients."""
    function = getattr(space if hasattr(space, op) else torch, op)
    generator = torch.Generator(like.device).manual_seed(0)
    count, length = like.shape
    if op == "cross_entropy":
        target = torch.randint(length, (count,), generator=generator, device=like.device)
        return lambda x: function(x, target, reduction="none"), []
    if op.endswith("norm"):
        draw = partial(torch.randn, length, generator=generator, device=like.device, dtype=like.dtype)
        parameters = [draw().requires_grad_() for _ in range(1 + (op == "layer_norm"))]
        return lambda x: function(x, [length], *parameters), parameters
    return lambda x: function(x, -1), []


def _both_ways(
    function: Callable[[Tensor], Tensor], parameters: list[Tensor], x: Tensor, grad: Tensor
) -> Any:
    return torch.autograd.grad(function(x), [x, *parameters], grad)


def rows_study(device: torch.device) -> dict[str, dict[str, float]]:
    """A backward's time is that of both ways, less the forward's."""
    on_gpu, times = device.type == "cuda", {}
    clock = gpu_microseconds if on_gpu else cpu_microseconds
    for case in _CASES.split(", "):
        op, dtype, length = case.split()
        shape = ((256 if on_gpu else 32) << 20) // DTYPES[dtype].itemsize // int(length), int(length)
        inputs = [
            torch.randn(shape, device=device, dtype=DTYPES[dtype], requires_grad=True) for _ in range(2)
        ]
        with torch.no_grad(), torch_reduce_ops.use_backend("reference"):
            expected = _function(op, torch_reduce_ops, inputs[0])[0](inputs[0])
        read, written, grad = inputs[0].nbytes, expected.nbytes, torch.randn_like(expected)
        forward = times[case] = {"floor": floor_microseconds(read + written, device)}
        backward = times[f"{case}, backward"] = {"floor": floor_microseconds(2 * read + written, device)}
        for name in ("cuda", "triton", "eager", "compiled") if on_gpu else ("cpu", "eager"):
            ours = name not in ("eager", "compiled")
            function, parameters = _function(op, torch_reduce_ops if ours else F, inputs[0])
            if name == "compiled":
                torch.compiler.reset()
                function = torch.compile(function, dynamic=False, fullgraph=True)
            with torch_reduce_ops.use_backend(name if ours else "auto"):
                with torch.no_grad():
                    if ours and not same_bits(function(inputs[0]), expected):
                        raise RuntimeError(f"{name} gave a wrong result on {case}")
                    forward[name] = clock([partial(function, each) for each in inputs])
                if name != "compiled":
                    both = clock([partial(_both_ways, function, parameters, each, grad) for each in inputs])
                    backward[name] = both - forward[name]
            torch.cuda.empty_cache()  # A dead graph's memory is not given back during the next capture.
    return times
