"""Checks, then times, every contender on one case."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import torch_reduce_ops

from . import contenders
from .cases import Case
from .rows import LIBRARIES, Function
from .timing import (
    Call,
    copies_to_rotate,
    cpu_microseconds,
    floor_microseconds,
    gpu_microseconds,
    microseconds_after_torch,
    release_memory,
)

SMALL_MICROSECONDS = 20


@dataclass
class Measurement:
    case: str
    moved_bytes: int
    selected: str
    floor: float
    microseconds: dict[str, float]
    after_torch: dict[str, float]  # Only for small calls on a GPU.


def same_bits(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in (actual, expected)))


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """A peer adds in an order of its own."""
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    scale = expected.float().nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual.float(), expected.float(), rtol=0.02, atol=0.02 * scale, equal_nan=True)


def _gradients(function: Function, grad: torch.Tensor, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
    # A leaf that is kept may stay tied to the stream of an earlier call, which would break a capture.
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    return torch.autograd.grad(function(*leaves), [each for each in leaves if each.requires_grad], grad)


class _Trial:
    """A case's tensors, and what `reference` makes of the first of them."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        copies = copies_to_rotate(case.input_bytes) if device.type == "cuda" else 1
        operands, reference = case.operands(device), contenders.ours(case, "reference")
        self.inputs = [(*case.inputs(device), *operands) for _ in range(copies)]
        self.expected = reference(*self.inputs[0])
        self.grads = [torch.randn_like(self.expected) for _ in range(copies * case.backward)]
        with torch_reduce_ops.use_backend("reference"):
            self.gradients = self._first_gradients(reference)
        # A backward reads a gradient of the result's size, and the input or the result.
        self.moved_bytes = sum(each.nbytes for each in (*self.inputs[0], self.expected, *self.gradients))

    def _first_gradients(self, function: Function) -> Sequence[torch.Tensor]:
        return _gradients(function, self.grads[0], *self.inputs[0]) if self.grads else ()

    def checked(self, name: str, ours: bool) -> Function | None:
        """The contender's function, once it has run. None if it has no way to."""
        try:
            function = (
                contenders.ours(self.case, name) if ours else contenders.peer(self.case, name, self.device)
            )
            if function is None:
                return None
            result, gradients = function(*self.inputs[0]), self._first_gradients(function)
            if ours:
                right = all(map(same_bits, (result, *gradients), (self.expected, *self.gradients)))
            else:
                right = _close(result, self.expected)  # torch's 16-bit gradients are too coarse to compare.
            if not right:
                raise RuntimeError(f"{name} gave a wrong result on {self.case.name}")
        except Exception as error:  # A library refuses with whatever its compiler raises.
            if name not in LIBRARIES:
                raise
            print(f"  {name} is left out: {error!r:.150}", file=sys.stderr, flush=True)
            return None
        return function

    def time(self, function: Function, clock: Callable[[Sequence[Call]], float]) -> float:
        """A backward's time is that of both ways, less the forward's."""
        forward = clock([partial(function, *each) for each in self.inputs])
        if not self.grads:
            return forward
        pairs = zip(self.grads, self.inputs, strict=True)
        return clock([partial(_gradients, function, grad, *each) for grad, each in pairs]) - forward


def measure(case: Case, backends: Sequence[str], peers: Sequence[str], device: torch.device) -> Measurement:
    on_gpu, trial = device.type == "cuda", _Trial(case, device)
    floor, times, after_torch = floor_microseconds(trial.moved_bytes, device), {}, {}
    for name in (*backends, *peers):
        release_memory()
        # A backward runs on the backend that is chosen when it starts.
        with torch_reduce_ops.use_backend(name if name in backends else "auto"):
            if function := trial.checked(name, name in backends):
                times[name] = trial.time(function, gpu_microseconds if on_gpu else cpu_microseconds)
                if on_gpu and floor < SMALL_MICROSECONDS:
                    after_torch[name] = trial.time(function, microseconds_after_torch)
    selected = contenders.selected(case, trial.inputs[0])
    return Measurement(case.name, trial.moved_bytes, selected, floor, times, after_torch)
