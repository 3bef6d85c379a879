"""Plans the implicit matrix products of kernels.py, which take every convolution that is not depthwise.

An operand is read where it lies if its channels are contiguous, aligned vectors. Otherwise it is copied
first. A *tile* is the part of the product that one thread block computes, and no tile changes a bit.
"""

from __future__ import annotations

import math
from typing import Any

from torch_reduce_ops._backends.gpu import DeviceInfo, has_exact_float64_tensor_cores
from torch_reduce_ops._backends.triton.builder import TritonBuilder, pointer
from torch_reduce_ops._backends.triton.dot import ALREADY_TF32
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, collapse, round_up
from torch_reduce_ops._core.operand import Operand

from ...products.problem import Arithmetic, Product
from ...products.triton.tiles import fitting, tile_count
from ...products.triton.tuning import FIXED_TILE, ONE_DEEP_TILE, Tile
from ...tile_check import TESTED_ARCHITECTURES, tiles_agree
from ..problem import CHANNELS, FIRST_SPATIAL_DIM, Convolution, WeightGradient
from . import tuning
from .copies import add_copy
from .fold import add_fold
from .indexing import aligned_pointer, channel_vector, count, divisor, in_units_of, layout_code, window_of
from .kernels import convolution_kernel, weight_gradient_kernel

_FEW_CHANNELS = 4


def padded_channels(convolution: Convolution) -> int:
    """Returns the input channels of a group, with the zeros that 16-bit floats get to make whole vectors.

    The tensor cores add sixteen products at a time, so this rule is part of the definition of the result.
    """
    channels = convolution.input_channels
    if convolution.arithmetic is not Arithmetic.HALF:
        return channels
    return _FEW_CHANNELS if channels <= _FEW_CHANNELS else round_up(channels, VECTOR_BYTES // 2)


def _longest_vector(operand: Operand, channels: int) -> int:
    """Returns the vector of a copy with this many channels. float64 is loaded singly, as in a product."""
    return 1 if operand.dtype.itemsize == 8 else math.gcd(channels, VECTOR_BYTES // operand.dtype.itemsize)


def _whole_vectors(operand: Operand) -> int:
    """Returns the operand's channels, rounded up to whole vectors. It is for the columns of a product."""
    return round_up(operand.shape[CHANNELS], _longest_vector(operand, VECTOR_BYTES))


def _is_readable(operand: Operand, channels: int, tf32: bool) -> bool:
    is_aligned = channel_vector(operand) >= _longest_vector(operand, channels)
    return operand.shape[CHANNELS] == channels and is_aligned and not tf32


def _readable(builder: TritonBuilder, operand: Operand, channels: int, tf32: bool) -> Operand:
    """Returns a tensor with the dims of an input, padded to so many channels, as the kernels can read it."""
    return operand if _is_readable(operand, channels, tf32) else add_copy(builder, operand, channels, tf32)


def _permuted(operand: Operand, *first_dims: int) -> Operand:
    return operand.permute([*first_dims, *range(FIRST_SPATIAL_DIM, len(operand.shape))])


def _readable_weight(builder: TritonBuilder, convolution: Convolution, channels: int) -> tuple[Operand, int]:
    """Returns the weight as the kernel can read it, and the kernel's COLUMN_VECTOR.

    The tensor cores take 16-bit floats either way round, and TF32 only along the input channels. Other floats
    are read from shared memory along the output channels, and would meet bank conflicts otherwise.
    """
    weight, arithmetic = convolution.weight, convolution.arithmetic
    by_columns = _permuted(weight, CHANNELS, 0, 1)
    columns = _whole_vectors(by_columns)
    if arithmetic is Arithmetic.HALF:
        is_by_columns = channels == convolution.input_channels and _is_readable(
            by_columns, columns, tf32=False
        )
    else:
        is_by_columns = arithmetic is not Arithmetic.TF32
    if is_by_columns:
        padded = _permuted(_readable(builder, by_columns, columns, tf32=False), 1, CHANNELS, 0)
        return padded.narrow(1, 0, convolution.output_channels), _longest_vector(weight, columns)
    return _permuted(
        _readable(builder, _permuted(weight, 1, 0, CHANNELS), channels, convolution.tf32), 1, 0, CHANNELS
    ), 0


def tiles_for(product: Product, tiles: tuple[Tile, ...], gpu: DeviceInfo) -> list[Tile]:
    """Returns those of the tiles that fit the GPU, or one fixed tile where the choice might change a bit."""
    if product.arithmetic is Arithmetic.FLOAT64 and not has_exact_float64_tensor_cores(gpu.architecture):
        return [ONE_DEEP_TILE]
    is_untested = product.tf32 and gpu.architecture not in TESTED_ARCHITECTURES
    if is_untested or not tiles_agree("products", product.device, product.element):
        return [FIXED_TILE]
    return fitting(tiles, product, gpu)


def fastest_tile(product: Product, tiles: tuple[Tile, ...], gpu: DeviceInfo) -> Tile:
    return min(tiles_for(product, tiles, gpu), key=lambda tile: tuning.estimated_ns(tile, product, gpu))


def _common_arguments(convolution: Convolution, tile: Tile) -> dict[str, Any]:
    input, vector = convolution.input, _longest_vector(convolution.input, convolution.input.shape[CHANNELS])
    return {
        "warps": tile.warps,
        "stages": tile.stages,
        "input": aligned_pointer(input, vector),
        "window": window_of(convolution),
        "input_strides": in_units_of(vector, input),
        "channel_vectors": divisor(input.shape[CHANNELS] // vector),
        "groups": count(convolution.groups),
        "columns": count(convolution.output_channels),
        "HEIGHT": tile.height,
        "WIDTH": tile.width,
        "DEPTH": tile.depth,
        "VECTOR": vector,
        "DIMS": len(convolution.axes),
        "TF32": ALREADY_TF32 if convolution.tf32 else 0,
    }


def add_convolution(builder: TritonBuilder, convolution: Convolution) -> Tile:
    """Adds the copies, and a launch for each phase. Returns the last phase's tile."""
    channels, bias = padded_channels(convolution), convolution.bias
    input = _readable(builder, convolution.input, channels, convolution.tf32)
    weight, column_vector = _readable_weight(builder, convolution, channels)
    for phase in convolution._replace(input=input, weight=weight).phases():
        product, out_code = phase.as_product(), layout_code(phase.out)
        tile = fastest_tile(product, tuning.TILES[product.arithmetic], builder.gpu)
        common = _common_arguments(phase, tile)
        weight_vector = column_vector or common["VECTOR"]
        builder.launch(
            convolution_kernel,
            programs=tile_count(product, tile),
            **common,
            weight=aligned_pointer(phase.weight, weight_vector),
            bias=pointer(bias, product.element),
            out=aligned_pointer(phase.out, out_code),
            weight_strides=in_units_of(weight_vector, _permuted(phase.weight, 1, 0, CHANNELS)),
            out_strides=in_units_of(1, phase.out),
            bias_group_stride=bias.strides[0] if bias else 0,
            bias_channel_stride=bias.strides[1] if bias else 0,
            rows=count(product.rows),
            depth=count(product.depth),
            COLUMN_VECTOR=column_vector,
            OUT=out_code,
            ONE_TAP=channels % tile.depth == 0,
            MANY_RUNS=product.runs > 1,
            HAS_BIAS=bias is not None,
        )
    return tile


def _as_matrices(grad: Operand) -> Operand | None:
    """Returns a view in which dim 0 has all the positions, if the strides allow one."""
    dims = list(zip(grad.shape, grad.strides, strict=True))
    places = collapse([dims[0], *dims[FIRST_SPATIAL_DIM:]]) or [(1, 0)]
    shape, strides = zip(places[0], *dims[1:FIRST_SPATIAL_DIM], strict=True)
    return grad.as_strided(shape, strides) if len(places) == 1 else None


def add_weight_gradient(builder: TritonBuilder, gradient: WeightGradient) -> Tile:
    """Adds the copies, the launch that computes each run's totals, and the fold that adds those."""
    convolution, runs = gradient.of, gradient.runs
    weight, grad, tf32 = convolution.weight, convolution.out, convolution.tf32
    channels, columns, taps = padded_channels(convolution), _whole_vectors(grad), math.prod(convolution.taps)
    input = _readable(builder, convolution.input, channels, tf32)
    if not (_is_readable(grad, columns, tf32) and _as_matrices(grad)):
        grad = add_copy(builder, grad, columns, tf32)
    matrices, grad_vector = _as_matrices(grad), _longest_vector(grad, columns)
    assert matrices is not None

    # The weight is dense in either memory format, so its groups and its taps each merge into one dim.
    tap_stride = weight.strides[-1] if taps > 1 else 0
    shape = convolution.groups * convolution.output_channels, taps, convolution.input_channels
    target = weight.as_strided(
        shape, (taps * convolution.input_channels, tap_stride, weight.strides[CHANNELS])
    )
    needs_fold = runs > 1 or channels != convolution.input_channels or not target.dense_in([2, 1, 0])
    totals = builder.temporary((runs, *shape[:2], channels), widened(weight.dtype)) if needs_fold else target

    sizes = {"rows": taps * channels, "depth": min(gradient.run_length, convolution.patch_count)}
    product = convolution.as_product()._replace(outer=runs, **sizes)  # type: ignore[arg-type]
    tile = fastest_tile(product, tuning.GRADIENT_TILES[product.arithmetic], builder.gpu)
    common = _common_arguments(convolution._replace(input=input), tile)
    builder.launch(
        weight_gradient_kernel,
        programs=tile_count(product, tile),
        **common,
        grad=aligned_pointer(matrices, grad_vector),
        totals=pointer(totals, totals.dtype, VECTOR_BYTES),
        grad_strides=in_units_of(grad_vector, matrices),
        patch_vectors=count(product.rows // common["VECTOR"]),
        positions=count(convolution.patch_count),
        run_length=count(gradient.run_length),
        GRAD_VECTOR=grad_vector,
    )
    if needs_fold:
        add_fold(builder, totals, target)
    return tile
