"""The *fold*, the launch that makes a weight's gradient by adding the totals of its runs in order."""

# mypy: disable-error-code="no-untyped-def"
import math

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.builder import TritonBuilder, pointer
from torch_reduce_ops._backends.triton.reducers import narrow
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.operand import Operand

from . import tuning
from .indexing import count, dims, divisors, offset_of, unravel


@triton.jit
def weight_fold_kernel(
    totals,  # Dense, of the shape (runs, output channels, taps, padded channels).
    weight,
    sizes,  # The padded channels and the taps, as Divisors.
    strides,  # The weight's, for the last three dims of the totals.
    channels,  # Their number without the padding.
    elements,  # Of one run.
    runs,
    WIDTH: tl.constexpr,  # The elements that a program takes.
    LOADS: tl.constexpr,  # The runs whose loads are in flight at a time.
):
    element = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    totals += element
    total = tl.zeros((WIDTH,), totals.dtype.element_ty)
    for first in range(0, runs, LOADS):
        for run in tl.static_range(LOADS):
            total += tl.load(totals, (element < elements) & (first + run < runs), 0.0)
            totals += elements
    place = unravel(element, sizes, 2)
    in_weight = (element < elements) & (place[0] < channels)
    tl.store(weight + offset_of(place, strides, 3), narrow(total, weight.dtype.element_ty), in_weight)


def add_fold(builder: TritonBuilder, totals: Operand, weight: Operand) -> None:
    """`weight` has the shape (output channels, taps, channels), and `totals` has the runs before those."""
    runs, *shape = totals.shape
    width, warps, loads = next(launch for most, launch in tuning.FOLDS if runs <= most)
    builder.launch(
        weight_fold_kernel,
        programs=ceil_div(math.prod(shape), width),
        warps=warps,
        stages=1,
        totals=pointer(totals, totals.dtype),
        weight=pointer(weight, weight.dtype),
        sizes=divisors(shape[1:]),
        strides=dims(map(count, weight.strides)),
        channels=count(weight.shape[-1]),
        elements=count(math.prod(shape)),
        runs=count(runs),
        WIDTH=width,
        LOADS=loads,
    )
