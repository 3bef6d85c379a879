"""Plans a batch of dot products, or one long one. The general kernel would use one lane of each tile."""

from __future__ import annotations

import torch

from torch_reduce_ops._backends.gpu import DeviceInfo, has_exact_float64_tensor_cores
from torch_reduce_ops._backends.triton import tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.steps import Scratch, Step
from torch_reduce_ops._backends.triton.tuning import Tile
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from ..problem import Product, ProductProblem
from .run_kernels import dots_kernel
from .runs import fold_step
from .tiles import fitting

_SHALLOW_DEPTH = 32  # A step for short dot products, which a deep tile would mostly fill with zeros.


def tiles_for(problem: ProductProblem, p: Product, gpu: DeviceInfo) -> list[Tile]:
    """The list is empty unless each matrix of the result is one number."""
    if problem.ragged or (p.rows, p.columns) != (1, 1) or p.result_count * p.runs == 1:
        return []
    tile = tuning.DOT_TILES[p.element.itemsize]
    if p.element == torch.float64 and not has_exact_float64_tensor_cores(gpu.architecture):
        tile = tile._replace(depth=1, stages=1)
    elif p.depth <= 4 * _SHALLOW_DEPTH:
        tile = tile._replace(depth=_SHALLOW_DEPTH, warps=1, stages=2)
    return fitting([tile], p, gpu)


def plan_steps(
    problem: ProductProblem, p: Product, tile: Tile, gpu: DeviceInfo
) -> tuple[list[Step], list[Scratch]]:
    left, right, totals_place = p.left, p.right, p.out.place + 1
    vector, batch_strides = VECTOR_BYTES // p.element.itemsize, (*left[1:3], *right[1:3])
    is_contiguous = left.column_stride == right.row_stride == 1
    is_aligned = not any(problem.misalignments[each.place] for each in (left, right))
    if not (is_contiguous and is_aligned) or any(
        each % vector for each in (p.depth, tile.depth, *batch_strides)
    ):
        vector = 1
    operand = Pointer(p.element, vector * p.element.itemsize)
    constants = (
        ("CHAINS", tile.height),
        ("DEPTH", tile.depth),
        ("VECTOR", vector),
        ("CONTIGUOUS", is_contiguous),
    )
    pointers = operand, operand, Pointer(widened(p.element), VECTOR_BYTES)
    variant = Variant(dots_kernel, pointers, constants, tile.warps, stages=tile.stages)
    chains = p.result_count * p.runs
    integers = chains, p.inner, p.runs, p.depth, *batch_strides, left.column_stride, right.row_stride
    launch = Launch(variant, ceil_div(chains, tile.height), integers, gpu.architecture)
    steps = [Step(launch, (left.place, right.place, totals_place)), fold_step(p, totals_place, gpu)]
    return steps, [Scratch(widened(p.element), chains)]
