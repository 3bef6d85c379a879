"""Convolutions for the `reference` backend, which defines their bits with plain torch operators.

It gathers the patches of some positions at a time, and multiplies them as the reference of `products/` does.
problem.py defines the terms patch, run and strip.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.fused import add_products
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.program import Program, Step

from ..products.reference import multiply
from .problem import CHANNELS, FIRST_SPATIAL_DIM, STRIP_LENGTH, STRIPS_OF_A_RUN, Convolution, WeightGradient

_PATCH_ELEMENTS_AT_A_TIME = 1 << 22


def _places(sizes: tuple[int, ...], device: torch.device) -> list[Tensor]:
    """Returns one tensor for each dim, which has that dim's index of every place in row-major order."""
    ranges = [torch.arange(size, device=device) for size in sizes]
    return [indices.flatten() for indices in torch.meshgrid(*ranges, indexing="ij")]


def _patches(convolution: Convolution, input: Tensor, sample: Tensor, position: list[Tensor]) -> Tensor:
    """Returns the patches of these places, with the shape (groups, places, patch length)."""
    dims = (
        convolution.axes,
        position,
        _places(convolution.taps, input.device),
        input.shape[FIRST_SPATIAL_DIM:],
    )
    indices, is_inside = [], torch.tensor(True, device=input.device)
    for axis, along, tap, size in zip(*dims, strict=True):
        index = axis.start + along[:, None] * axis.stride + tap * axis.dilation
        indices.append(index.clamp(0, size - 1))
        is_inside = is_inside & (index == indices[-1])
    elements = input.movedim((1, CHANNELS), (-2, -1))[(sample[:, None], *indices)]
    return elements.where(is_inside[..., None, None], 0).permute(2, 0, 1, 3).flatten(2)


def _convolve(
    convolution: Convolution, input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    matrices = weight.movedim(CHANNELS, -1).flatten(2).mT
    places = _places((len(out), *convolution.positions), out.device)
    count = max(_PATCH_ELEMENTS_AT_A_TIME // (convolution.groups * convolution.patch_length + 1), 1)
    totals = []
    for sample, *position in zip(*(indices.split(count) for indices in places), strict=True):
        totals.append(multiply(_patches(convolution, input, sample, position), matrices))
    total = torch.cat(totals, 1)
    if bias is not None:
        total += bias[:, None]
    out.copy_(total.unflatten(1, (len(out), *convolution.positions)).movedim((0, -1), (1, CHANNELS)))


def _run_lengths(gradient: WeightGradient) -> list[int]:
    """Returns the number of positions in each run."""
    if not gradient.of.is_depthwise:
        whole, rest = divmod(gradient.of.patch_count, gradient.run_length)
        return [gradient.run_length] * whole + [rest] * bool(rest)
    line = gradient.of.positions[-1]
    strips = [min(STRIP_LENGTH, line - first) for first in range(0, line, STRIP_LENGTH)]
    strips *= gradient.of.strip_count // ceil_div(line, STRIP_LENGTH)
    return [sum(strips[first : first + STRIPS_OF_A_RUN]) for first in range(0, len(strips), STRIPS_OF_A_RUN)]


def _weight_gradient(gradient: WeightGradient, input: Tensor, grad: Tensor, weight: Tensor) -> None:
    convolution, lengths = gradient.of, _run_lengths(gradient)
    shape = convolution.groups, convolution.output_channels, convolution.patch_length
    total = zeros = grad.new_zeros(shape, dtype=widened(grad.dtype))
    places = _places((len(grad), *convolution.positions), grad.device)
    for sample, *position in zip(*(indices.split(lengths) for indices in places), strict=True):
        grads = grad.movedim((1, CHANNELS), (-2, -1))[(sample, *position)].permute(1, 2, 0)
        total = total + add_products(zeros, grads, _patches(convolution, input, sample, position))
    weight.copy_(total.unflatten(2, (*convolution.taps, -1)).movedim(-1, CHANNELS))


def plan(problem: Convolution | WeightGradient) -> Program:
    if isinstance(problem, WeightGradient):
        tensors = problem.of.input, problem.of.out, problem.of.weight
        return Program.of_one_step("formula", partial(_weight_gradient, problem), *tensors)
    steps = [
        Step(partial(_convolve, phase), (phase.input, phase.weight, phase.bias, phase.out))
        for phase in problem.phases()
    ]
    return Program("formula", steps)
