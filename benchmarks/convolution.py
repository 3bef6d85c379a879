"""Convolutions against cuDNN's, layer by layer, and causal depthwise ones against the memory floor.

cuDNN runs as it does in a program that has not set `torch.backends.cudnn.benchmark`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .compare import Function, Times, time_case, with_ratios
from .convolution_layers import CAUSAL, LAYERS, LAYERS_NOT_TUNED_ON, Layer
from .model import running_as
from .timing import floor_microseconds

_CAUSAL_TAPS = 4
_TUNED_ON = [layer for layers in LAYERS.values() for layer in layers]
# Each suite has its layers, their dtype and their memory format. float32 uses TF32, as it does by default.
_SUITES = {
    "convolution": (_TUNED_ON, torch.bfloat16, torch.channels_last),
    "convolution-odd": (LAYERS_NOT_TUNED_ON, torch.bfloat16, torch.channels_last),
    "convolution-contiguous": (_TUNED_ON, torch.bfloat16, torch.contiguous_format),
    "convolution-float32": (_TUNED_ON, torch.float32, torch.contiguous_format),
}


def operands(
    layer: Layer, dtype: torch.dtype, form: torch.memory_format, device: torch.device
) -> list[Tensor]:
    """Returns a layer's input, its weight, and a gradient for its result."""
    side = (layer.side + 2 * layer.padding - layer.kernel) // layer.stride + 1
    shapes = (
        (layer.batch, layer.inputs, layer.side, layer.side),
        (layer.outputs, layer.inputs // layer.groups, layer.kernel, layer.kernel),
        (layer.batch, layer.outputs, side, side),
    )
    return [torch.empty(shape, dtype=dtype, device=device, memory_format=form).normal_() for shape in shapes]


def _forward(layer: Layer, input: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
    return torch.conv2d(input, weight, None, layer.stride, layer.padding, 1, layer.groups)


def _gradient(wanted: list[bool], layer: Layer, input: Tensor, weight: Tensor, grad: Tensor) -> Any:
    options = [layer.stride] * 2, [layer.padding] * 2, [1, 1], False, [0, 0], layer.groups
    return torch.ops.aten.convolution_backward(grad, input, weight, None, *options, wanted)


PASSES: dict[str, Function] = {
    "forward": _forward,
    "input's gradient": partial(_gradient, [True, False, False]),
    "weight's gradient": partial(_gradient, [False, True, False]),
}


def _time(case: str, make: Any, function: Any, names: Sequence[str]) -> Times:
    row: dict[str, float] = {}
    for name in names:
        with running_as(name):
            row |= time_case(case, make, {name: function})[case]
    return {case: row}


def _layer_times(suite: str, backends: Sequence[str], device: torch.device, wanted: str) -> Times:
    layers, dtype, form = _SUITES[suite]
    times: Times = {}
    for title, function in PASSES.items():
        rows: Times = {}
        for layer in layers:
            # No model needs the gradient of its images.
            if re.search(wanted, case := f"{layer}: {title}") and (layer.inputs > 4 or "input" not in title):
                make = partial(operands, layer, dtype, form, device)
                rows |= _time(case, make, partial(function, layer), (*backends, "torch"))
        times |= with_ratios(rows, backends, title) if rows else {}
    return times


def causal_cases(device: torch.device) -> Iterator[tuple[str, Any]]:
    """Yields each case's name, and a function that makes its input, weight and bias."""

    def make(batch: int, channels: int, tokens: int, is_transposed: bool) -> list[Tensor]:
        random = partial(torch.randn, dtype=torch.bfloat16, device=device)
        input = random(batch, tokens, channels).mT if is_transposed else random(batch, channels, tokens)
        return [input, random(channels, 1, _CAUSAL_TAPS), random(channels)]

    for sizes in CAUSAL:
        for is_transposed, layout in ((False, "tokens"), (True, "channels")):
            yield f"{'x'.join(map(str, sizes))}, {layout} contiguous", partial(make, *sizes, is_transposed)


def causal_convolution(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.conv1d(input, weight, bias, padding=_CAUSAL_TAPS - 1, groups=len(weight))


def _causal_times(backends: Sequence[str], device: torch.device, wanted: str) -> Times:
    times: Times = {}
    for case, make in causal_cases(device):
        if re.search(wanted, case):
            times |= _time(case, make, causal_convolution, (*backends, "torch"))
            times[case]["floor"] = floor_microseconds(2 * make()[0].nbytes, device)
    return with_ratios(times, backends, "causal")


CONVOLUTION_SUITES = {name: partial(_layer_times, name) for name in _SUITES} | {
    "convolution-causal": _causal_times
}
