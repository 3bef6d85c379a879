"""Matrix products in Triton: chooses the tile, by rule."""

from __future__ import annotations

from typing import Any

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo
from torch_reduce_ops._backends.triton import target_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.tuning import Tile
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from ..problem import RUN, Matrices, Product, ProductProblem, Ragged
from . import kernel

_ALONG_ROWS, _ALONG_COLUMNS = int(kernel.ALONG_ROWS.value), int(kernel.ALONG_COLUMNS.value)
_OFFSETS = Pointer(torch.int32, 4)


def _layout(matrices: Matrices, rows: int, columns: int, misalignment: int, vector: int) -> int:
    """As kernel.py spells it. A dim of one element goes with any stride."""
    sides = (_ALONG_COLUMNS, columns, matrices.column_stride), (_ALONG_ROWS, rows, matrices.row_stride)
    for (dim, size, stride), (_, other_size, other_stride) in (sides, sides[::-1]):
        if stride == 1 and size > 1:
            steps = size, other_stride * (other_size > 1), matrices.outer_stride, matrices.inner_stride
            return dim | (1 if misalignment or any(each % vector for each in steps) else vector)
    return 1


def tiles_for(product: Product, gpu: DeviceInfo) -> list[Tile]:
    """Those that the planner chooses from. Several runs take twice the registers."""
    return [
        tile
        for tile in tuning.PRODUCT_TILES[product.element.itemsize]
        if _stages(product, tile, gpu) >= min(tile.stages, 2)
        and (product.depth <= RUN or tile.height * tile.width <= tuning.MANY_RUNS_TILE)
    ]


def _programs(product: Product, tile: Tile, ragged: Ragged) -> int:
    down, across = ceil_div(product.rows, tile.height), ceil_div(product.columns, tile.width)
    return (down + product.inner if ragged is Ragged.ROWS else product.outer * product.inner * down) * across


def _stages(product: Product, tile: Tile, gpu: DeviceInfo) -> int:
    stage_bytes = (tile.height + tile.width) * tile.depth * product.element.itemsize
    return min(tile.stages, gpu.shared_bytes // stage_bytes)


def choose_tile(product: Product, gpu: DeviceInfo, ragged: Ragged = Ragged.NONE) -> Tile:
    """The one whose busiest multiprocessor is done first."""

    def cycles(tile: Tile) -> float:
        steps = ceil_div(product.depth, tile.depth) + tuning.PRODUCT_START_STEPS
        waves = ceil_div(_programs(product, tile, ragged), gpu.multiprocessors)
        return waves * steps * tile.depth * tile.cycles

    return min(tiles_for(product, gpu), key=cycles)


def oriented(product: Product) -> Product:
    """Tensor cores take many rows but few columns, so a short side is made the columns."""
    return product.transposed() if product.rows < min(product.columns, tuning.FEW_PRODUCT_ROWS) else product


def plan_launch(problem: ProductProblem, p: Product, tile: Tile, gpu: DeviceInfo) -> Launch:
    size, ragged = p.element.itemsize, problem.ragged
    shapes = (p.left, p.rows, p.depth), (p.right, p.depth, p.columns), (p.out, p.rows, p.columns)
    vector = VECTOR_BYTES // size if tile.depth > 1 else 1
    # A group may start anywhere, so no vector lies along the dim that is cut.
    cut = {Ragged.ROWS: (_ALONG_ROWS, 0, _ALONG_ROWS), Ragged.DEPTH: (_ALONG_COLUMNS, _ALONG_ROWS, 0)}
    layouts = (_layout(*each, problem.misalignments[each[0].place], vector) for each in shapes)
    left, right, out = (
        dim | 1 if each & dim else each for each, dim in zip(layouts, cut.get(ragged, (0, 0, 0)), strict=True)
    )
    varies = _ALONG_ROWS * (p.bias.row_stride != 0) | _ALONG_COLUMNS * (p.bias.column_stride != 0)
    pointers = [
        Pointer(p.element, (each & kernel.VECTOR_BITS.value) * size) for each in (left, right, 1, out)
    ]
    pointers.append(_OFFSETS)
    constants = (
        ("HEIGHT", tile.height),
        ("WIDTH", tile.width),
        ("DEPTH", tile.depth),
        ("BAND", tuning.PRODUCT_BAND),
        ("LEFT", left),
        ("RIGHT", right),
        ("OUT", out),
        ("BIAS", 0 if p.bias.place < 0 else varies or _ALONG_COLUMNS),
        ("MANY_RUNS", p.depth > RUN),
        ("RAGGED", int(ragged)),
    )
    variant = Variant(
        kernel.product_kernel,
        tuple(pointers),
        constants,
        tile.warps,
        stages=_stages(p, tile, gpu),
    )
    integers = p.inner, p.rows, p.columns, p.depth, *p.left[1:], *p.right[1:], *p.bias[1:], *p.out[1:]
    return Launch(variant, _programs(p, tile, ragged), integers, gpu.architecture)


def plan_check(problem: ProductProblem, gpu: DeviceInfo) -> Launch:
    p, variant = problem.product, Variant(kernel.offsets_kernel, (_OFFSETS,), (("WIDTH", WARP),), 1, True)
    length = p.rows if problem.ragged is Ragged.ROWS else p.depth
    return Launch(variant, ceil_div(p.inner, WARP), (p.inner, length), gpu.architecture)


def _kernel(problem: ProductProblem, product: Product, tile: Tile) -> Kernel:
    launch = plan_launch(problem, product, tile, target_of(problem.device))
    check = plan_check(problem, target_of(problem.device)) if problem.ragged else None
    left, right, bias = product.left.place, product.right.place, product.bias.place

    def run(*tensors: Any) -> None:
        ends = None
        if check:
            check(ends := tensors[2])
        launch(tensors[left], tensors[right], None if bias < 0 else tensors[bias], tensors[-1], ends)

    return Kernel(f"tiles of {tile.height}x{tile.width}x{tile.depth}", run)


def plan(problem: ProductProblem) -> Kernel:
    product = problem.product if problem.ragged else oriented(problem.product)
    return _kernel(problem, product, choose_tile(product, target_of(problem.device), problem.ragged))


def every_kernel(problem: ProductProblem) -> list[Kernel]:
    """With each tile, and the operands either way round. All must give the same bits."""
    ways, tiles = (
        (problem.product, problem.product.transposed()),
        tiles_for(problem.product, target_of(problem.device)),
    )
    return [_kernel(problem, product, tile) for tile in tiles for product in ways]
