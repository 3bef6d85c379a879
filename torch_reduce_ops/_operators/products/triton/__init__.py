"""Matrix products in Triton: chooses the tile, by rule."""

from __future__ import annotations

from collections.abc import Sequence

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._backends.triton import target_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.tuning import Tile
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from ..problem import RUN, Matrices, Product, ProductProblem
from . import kernel

_ALONG_ROWS, _ALONG_COLUMNS = int(kernel.ALONG_ROWS.value), int(kernel.ALONG_COLUMNS.value)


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


def _programs(product: Product, tile: Tile) -> int:
    return (
        product.outer
        * product.inner
        * ceil_div(product.rows, tile.height)
        * ceil_div(product.columns, tile.width)
    )


def _stages(product: Product, tile: Tile, gpu: DeviceInfo) -> int:
    stage_bytes = (tile.height + tile.width) * tile.depth * product.element.itemsize
    return min(tile.stages, gpu.shared_bytes // stage_bytes)


def choose_tile(product: Product, gpu: DeviceInfo) -> Tile:
    """The one whose busiest multiprocessor is done first."""

    def cycles(tile: Tile) -> float:
        steps = ceil_div(product.depth, tile.depth) + tuning.PRODUCT_START_STEPS
        return ceil_div(_programs(product, tile), gpu.multiprocessors) * steps * tile.depth * tile.cycles

    return min(tiles_for(product, gpu), key=cycles)


def oriented(product: Product) -> Product:
    """Tensor cores take many rows but few columns, so a short side is made the columns."""
    return product.transposed() if product.rows < min(product.columns, tuning.FEW_PRODUCT_ROWS) else product


def plan_launch(p: Product, misalignments: Sequence[int], tile: Tile, gpu: DeviceInfo) -> Launch:
    size = p.element.itemsize
    shapes = (p.left, p.rows, p.depth), (p.right, p.depth, p.columns), (p.out, p.rows, p.columns)
    vector = VECTOR_BYTES // size if tile.depth > 1 else 1
    left, right, out = (_layout(*each, misalignments[each[0].place], vector) for each in shapes)
    varies = _ALONG_ROWS * (p.bias.row_stride != 0) | _ALONG_COLUMNS * (p.bias.column_stride != 0)
    pointers = tuple(
        Pointer(p.element, (each & kernel.VECTOR_BITS.value) * size) for each in (left, right, 1, out)
    )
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
    )
    variant = Variant(kernel.product_kernel, pointers, constants, tile.warps, stages=_stages(p, tile, gpu))
    integers = p.inner, p.rows, p.columns, p.depth, *p.left[1:], *p.right[1:], *p.bias[1:], *p.out[1:]
    return Launch(variant, _programs(p, tile), integers, gpu.architecture)


def _kernel(problem: ProductProblem, product: Product, tile: Tile) -> Kernel:
    launch = plan_launch(product, problem.misalignments, tile, target_of(problem.device))
    left, right, bias = product.left.place, product.right.place, product.bias.place
    return Kernel(
        f"tiles of {tile.height}x{tile.width}x{tile.depth}",
        lambda *tensors: launch(
            tensors[left], tensors[right], None if bias < 0 else tensors[bias], tensors[-1]
        ),
    )


def plan(problem: ProductProblem) -> Kernel:
    product = oriented(problem.product)
    return _kernel(problem, product, choose_tile(product, target_of(problem.device)))


def every_kernel(problem: ProductProblem) -> list[Kernel]:
    """With each tile, and the operands either way round. All must give the same bits."""
    ways, tiles = (
        (problem.product, problem.product.transposed()),
        tiles_for(problem.product, target_of(problem.device)),
    )
    return [_kernel(problem, product, tile) for tile in tiles for product in ways]
