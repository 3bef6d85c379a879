"""`Convolution` and `WeightGradient`, which describe their work to a backend by layouts alone.

These terms are used throughout this folder:

    position   One place in the spatial dims of the result.
    tap        One place in the spatial dims of the weight. A 3x3 kernel has nine.
    patch      The input elements that one position reads: each tap in row-major order, and within a tap the
               channels of one group. An element outside the input counts as zero.
    run        A part of a long sum that is accumulated from zero. The runs' totals are then added in order.
    strip      STRIP_LENGTH neighbouring positions along the last dim, or what is left at that dim's end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch_reduce_ops._core.geometry import ceil_div, dense_strides, previous_power_of_two
from torch_reduce_ops._core.operand import Operand

from ..products.problem import RUN_LENGTH, Arithmetic, Matrices, Product

CHANNELS, FIRST_SPATIAL_DIM = 2, 3
"""Where the channels of a group, and the spatial dims, lie in each tensor of a `Convolution`."""

# These numbers are part of the definition of the weight's gradient, so changing one would change bits.
STRIP_LENGTH, STRIPS_OF_A_RUN = 8, 32
_SHORTEST_RUN, _WEIGHTS_FOR_EACH_POSITION_OF_A_RUN = 2048, 128


class Axis(NamedTuple):
    """One spatial dim. A position's tap reads the input at `start + position * stride + tap * dilation`."""

    start: int
    stride: int
    dilation: int


class Convolution(NamedTuple):
    """A convolution in which the groups have a dim of their own. No size is 0, except a phase's taps."""

    input: Operand  # (batch, groups, input channels of a group, *spatial sizes)
    weight: Operand  # (groups, output channels of a group, input channels of a group, *taps)
    out: Operand  # (batch, groups, output channels of a group, *positions)
    bias: Operand | None  # (groups, output channels of a group)
    axes: tuple[Axis, ...]
    # In a transposed convolution, the input and the result have swapped roles in the formula of `Axis`.
    transposed: bool = False
    tf32: bool = False
    is_depthwise: bool = False  # If so, each group has one input channel and one output channel.

    @property
    def groups(self) -> int:
        return self.weight.shape[0]

    @property
    def output_channels(self) -> int:
        return self.weight.shape[1]

    @property
    def input_channels(self) -> int:
        return self.weight.shape[CHANNELS]

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[FIRST_SPATIAL_DIM:])

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(self.out.shape[FIRST_SPATIAL_DIM:])

    @property
    def patch_count(self) -> int:
        """The number of positions in the whole batch."""
        return self.out.shape[0] * math.prod(self.positions)

    @property
    def patch_length(self) -> int:
        return math.prod(self.taps) * self.input_channels

    @property
    def strip_count(self) -> int:
        """The number of strips in the whole batch."""
        return self.patch_count // self.positions[-1] * ceil_div(self.positions[-1], STRIP_LENGTH)

    @property
    def arithmetic(self) -> Arithmetic:
        return self.as_product().arithmetic

    def as_product(self) -> Product:
        """Returns the sizes of `patches @ weight.T`, with a matrix for each group. It has no tensors."""
        sizes = 1, self.groups, self.patch_count, self.output_channels, self.patch_length
        absent = Matrices(None)
        return Product(self.out.device, self.out.dtype, *sizes, absent, absent, absent, tf32=self.tf32)

    def phases(self) -> Iterator[Convolution]:
        """Yields convolutions that are not transposed, and that together write the whole result.

        In a transposed convolution with a stride of 2 and three taps, the even positions get the taps 0 and
        2, and the odd ones get tap 1. Each such set of positions is a *phase*. It is an ordinary convolution
        with a stride of 1, whose taps walk backwards through the input. A phase may have no taps at all.
        """
        if not self.transposed:
            yield self
            return
        firsts = [range(min(axis.stride, size)) for axis, size in zip(self.axes, self.positions, strict=True)]
        for first_positions in itertools.product(*firsts):
            phase = self._replace(transposed=False)
            for dim, first_position in enumerate(first_positions):
                phase = _phase_along(phase, dim, first_position)
            yield phase


def _every(operand: Operand, dim: int, indices: range) -> Operand:
    """Returns the view of an operand that has these indices along one spatial dim."""
    shape, strides, dim = list(operand.shape), list(operand.strides), FIRST_SPATIAL_DIM + dim
    offset = indices.start * strides[dim] if indices else 0
    shape[dim], strides[dim] = len(indices), strides[dim] * indices.step
    return operand.as_strided(shape, strides, offset)


def _phase_along(convolution: Convolution, dim: int, first_position: int) -> Convolution:
    """Narrows a convolution along one spatial dim, in which it is transposed, to one of its phases."""
    (start, stride, dilation), tap_count = convolution.axes[dim], convolution.taps[dim]
    common = math.gcd(stride, dilation)
    reaching = (tap for tap in range(tap_count) if (first_position - start - tap * dilation) % stride == 0)
    first_tap = next(reaching, tap_count)
    axis = Axis((first_position - start - first_tap * dilation) // stride, 1, -dilation // common)
    return convolution._replace(
        weight=_every(convolution.weight, dim, range(first_tap, tap_count, stride // common)),
        out=_every(convolution.out, dim, range(first_position, convolution.positions[dim], stride)),
        axes=(*convolution.axes[:dim], axis, *convolution.axes[dim + 1 :]),
    )


class WeightGradient(NamedTuple):
    """The gradient of a convolution's weight, which is a sum over all the positions of the batch.

    `of.out` holds the gradient of the convolution's result, and `of.weight` is what is written.
    """

    of: Convolution
    run_length: int  # In positions. A depthwise convolution's runs are STRIPS_OF_A_RUN strips instead.

    @property
    def runs(self) -> int:
        if self.of.is_depthwise:
            return ceil_div(self.of.strip_count, STRIPS_OF_A_RUN)
        return ceil_div(self.of.patch_count, self.run_length)


def weight_gradient_of(convolution: Convolution) -> WeightGradient:
    """Returns the gradient's problem, with a length of the runs that depends only on the weight's size.

    A small weight needs short runs to keep a GPU busy. A large one has enough elements for that, and needs
    long runs, since each run's totals take as much memory as the weight.
    """
    length = previous_power_of_two(math.prod(convolution.weight.shape) // _WEIGHTS_FOR_EACH_POSITION_OF_A_RUN)
    return WeightGradient(convolution, min(max(length, _SHORTEST_RUN), RUN_LENGTH))


def channels_last_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns dense strides for the input or the result of a `Convolution`, with the channels fastest."""
    return dense_strides(shape, [CHANNELS, 1, *range(len(shape) - 1, CHANNELS, -1), 0])
