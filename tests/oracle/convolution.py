"""Convolutions and their gradients, as docs/convolution.md writes them."""

import itertools
import math

import numpy as np
import torch

from .common import fixed_order, to_torch
from .products import RUN, chain, hopper, on_tensor_cores, to_tf32, wide


class Geometry:
    def __init__(self, weight, stride=1, padding=0, dilation=1, transposed=False, output_padding=0, groups=1):
        def for_each_dim(option):
            return np.broadcast_to(option, weight.dim() - 2)

        self.taps = np.array(list(np.ndindex(*weight.shape[2:])))
        self.stride, self.padding, self.dilation = map(for_each_dim, (stride, padding, dilation))
        self.extent = (np.array(weight.shape[2:]) - 1) * self.dilation + 1
        self.transposed, self.output_padding, self.groups = transposed, for_each_dim(output_padding), groups

    def result_sizes(self, sizes):
        sizes = np.array(sizes)
        if self.transposed:
            return (sizes - 1) * self.stride - 2 * self.padding + self.extent + self.output_padding
        return (sizes + 2 * self.padding - self.extent) // self.stride + 1


class Arithmetic:
    """Chains of fused multiply-adds, or an H100's tensor cores."""

    def __init__(self, input, groups, channels, patch_length, tf32):
        self.is_depthwise = groups > 1 and channels == 1 and patch_length <= RUN
        self.tf32 = tf32 and not self.is_depthwise and patch_length > 1
        self.dtype, self.is_half = input.dtype, input.itemsize == 2 and not self.is_depthwise
        self.on_tensor_cores = (on_tensor_cores(input) and self.is_half) or (self.tf32 and input.is_cuda)

    def padded(self, array, axis):
        """The tensor cores get each tap's 16-bit channels in whole vectors."""
        count, widths = array.shape[axis], [(0, 0)] * array.ndim
        if self.on_tensor_cores and self.is_half:
            widths[axis] = 0, 4 - count if count <= 4 else -count % 8
        return np.pad(array, widths)

    def run(self, left, right):
        left, right = (to_tf32(left), to_tf32(right)) if self.tf32 else (left, right)
        return hopper(left, right, self.dtype) if self.on_tensor_cores else chain(left, right)


def gathered(input, reads, groups):
    """From (positions, taps, dims) coordinates to (groups, batch * positions, taps, channels) elements."""
    sizes = np.array(input.shape[2:])
    is_inside = ((reads >= 0) & (reads < sizes)).all(-1)
    elements = np.where(is_inside, input[(..., *np.moveaxis(reads.clip(0, sizes - 1), -1, 0))], 0)
    elements = elements.reshape(len(input), groups, input.shape[1] // groups, *is_inside.shape)
    return np.concatenate(elements.transpose(0, 1, 3, 4, 2), axis=1)


def convolve(input, weight, bias, geometry, sizes, transposed, tf32):
    groups, values = geometry.groups, wide(input)
    weights = wide(weight).reshape(groups, len(weight) // groups, weight.shape[1], -1)
    weights = weights.transpose(0, 3, 1, 2) if transposed else weights.transpose(0, 3, 2, 1)
    _, tap_count, channels, output_channels = weights.shape
    arithmetic = Arithmetic(input, groups, channels, tap_count * channels, tf32)
    positions = np.array(list(np.ndindex(*sizes)))[:, None]
    if transposed:
        reads, rest = np.divmod(
            positions + geometry.padding - geometry.taps * geometry.dilation, geometry.stride
        )
        counts = (rest == 0).all(-1)  # A tap that falls between two input elements is left out.
    else:
        reads = positions * geometry.stride - geometry.padding + geometry.taps * geometry.dilation
        counts = np.ones(reads.shape[:2], bool)
    out = np.zeros((groups, len(input), len(positions), output_channels), values.dtype)
    for taps in filter(np.any, np.unique(counts, axis=0)):
        rows = (counts == taps).all(1)
        left = arithmetic.padded(gathered(values, reads[rows][:, taps], groups), 3)
        left = left.reshape(*left.shape[:2], -1)
        right = arithmetic.padded(weights[:, taps], 2).reshape(groups, -1, output_channels)
        runs = [
            arithmetic.run(left[..., k : k + RUN], right[:, k : k + RUN])
            for k in range(0, len(right[0]), RUN)
        ]
        out[:, :, rows] = sum(runs[1:], runs[0]).reshape(groups, len(input), -1, output_channels)
    out = out.transpose(1, 0, 3, 2).reshape(len(input), -1, len(positions))
    out = out if bias is None else out + wide(bias)[:, None]
    return to_torch(out.reshape(*out.shape[:2], *sizes), input.dtype)


@np.errstate(all="ignore")
def convolution(input, weight, bias=None, *options, tf32=False, **named):
    geometry = Geometry(weight, *options, **named)
    return convolve(
        input, weight, bias, geometry, geometry.result_sizes(input.shape[2:]), geometry.transposed, tf32
    )


def run_ends(grad, weight, is_depthwise):
    count, line = grad.numel() // grad.shape[1], grad.shape[-1]
    if is_depthwise:
        strip_ends = [
            first + min(end, line) for first in range(0, count, line) for end in range(8, line + 8, 8)
        ]
        return [*strip_ends[31:-1:32], count]
    length = min(max(2 ** int(math.log2(max(weight.numel() / 128, 1))), 2048), RUN)
    return [*range(length, count, length), count]


def weight_gradient(input, grad, weight, geometry, tf32):
    groups, channels = geometry.groups, weight.shape[1]
    arithmetic = Arithmetic(input, groups, channels, weight[0].numel(), tf32)
    positions = np.array(list(np.ndindex(*grad.shape[2:])))[:, None]
    reads = positions * geometry.stride - geometry.padding + geometry.taps * geometry.dilation
    patches = gathered(wide(input), reads, groups)
    patches = patches.reshape(*patches.shape[:2], -1)
    grads = np.concatenate(wide(grad).reshape(len(grad), groups, len(weight) // groups, -1), axis=-1)
    total = np.zeros((), patches.dtype)
    for start, end in itertools.pairwise([0, *run_ends(grad, weight, arithmetic.is_depthwise)]):
        total = total + arithmetic.run(grads[..., start:end], patches[:, start:end])
    return to_torch(
        total.reshape(len(weight), -1, channels).swapaxes(1, 2).reshape(weight.shape), input.dtype
    )


@np.errstate(all="ignore")
def gradients(grad, input, weight, bias=None, *options, tf32=False, **named):
    geometry = Geometry(weight, *options, **named)
    found = [convolve(grad, weight, None, geometry, input.shape[2:], not geometry.transposed, tf32)]
    if geometry.transposed:
        widths = [
            width for extra in (geometry.output_padding // geometry.stride)[::-1] for width in (0, extra)
        ]
        found.append(weight_gradient(grad, torch.nn.functional.pad(input, widths), weight, geometry, tf32))
    else:
        found.append(weight_gradient(input, grad, weight, geometry, tf32))
    if bias is not None:
        found.append(
            to_torch(fixed_order(wide(grad).swapaxes(0, 1).reshape(len(bias), -1), np.add, 0), bias.dtype)
        )
    return found


EXPECTED = {"convolution": convolution}
GRADIENTS = {"convolution": gradients}
