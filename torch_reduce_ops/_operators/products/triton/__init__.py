"""Matrix products in Triton: chooses between its two kernels."""

from __future__ import annotations

from types import ModuleType

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._backends.triton.steps import kernel_of_steps
from torch_reduce_ops._backends.triton.tuning import Tile

from ..problem import Product, ProductProblem
from . import general, tma
from .tiles import fastest, oriented


def choose(problem: ProductProblem, gpu: DeviceInfo) -> tuple[ModuleType, Product, Tile]:
    product = problem.product if problem.ragged else oriented(problem.product)
    tiles = tma.tiles_for(problem, product, gpu)
    family, tiles = (tma, tiles) if tiles else (general, general.tiles_for(problem, product, gpu))
    return family, product, fastest(tiles, product, gpu, problem.ragged)


def _kernel(problem: ProductProblem, family: ModuleType, product: Product, tile: Tile) -> Kernel:
    steps, scratch = family.plan_steps(problem, product, tile, target_of(problem.device))
    name = f"tiles of {tile.height}x{tile.width}x{tile.depth}" + ", by TMA" * (family is tma)
    name += ", from a copy of a small operand" * bool(scratch)
    return kernel_of_steps(name, problem.device, product.out.place + 1, steps, scratch)


def plan(problem: ProductProblem) -> Kernel:
    return _kernel(problem, *choose(problem, target_of(problem.device)))


def every_kernel(problem: ProductProblem) -> list[Kernel]:
    """With each tile, and the operands either way round. All must give the same bits."""
    return [
        _kernel(problem, family, product, tile)
        for family in (general, tma)
        for product in (problem.product, problem.product.transposed())
        for tile in family.tiles_for(problem, product, target_of(problem.device))
    ]
