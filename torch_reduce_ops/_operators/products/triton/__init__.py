"""Matrix products in Triton: chooses among its kernels."""

from __future__ import annotations

from types import ModuleType

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._backends.triton import target_of, tuning
from torch_reduce_ops._backends.triton.steps import kernel_of_steps
from torch_reduce_ops._backends.triton.tuning import Tile

from ...tile_check import tiles_agree
from ..problem import Product, ProductProblem
from . import dots, general, runs, tma
from .tiles import fastest, nanoseconds, oriented

_NOTES = {general: "", tma: ", by TMA", runs: ", a run to each", dots: ", with dot products on the diagonal"}


def choose(problem: ProductProblem, gpu: DeviceInfo) -> tuple[ModuleType, Product, Tile]:
    product = problem.product if problem.ragged else oriented(problem.product)
    if tiles := dots.tiles_for(problem, product, gpu):
        return dots, product, tiles[0]
    tiles = tma.tiles_for(problem, product, gpu)
    family, tiles = (tma, tiles) if tiles else (general, general.tiles_for(problem, product, gpu))
    tile = fastest(tiles, product, gpu, problem.ragged)
    if tiles := runs.tiles_for(problem, product, gpu):
        batch = runs.as_batch(product)
        for_runs = fastest(tiles, batch, gpu)
        if nanoseconds(for_runs, batch, gpu) * tuning.LEAST_GAIN_OF_RUNS < nanoseconds(tile, product, gpu):
            return runs, product, for_runs
    return family, product, tile


def _kernel(problem: ProductProblem, family: ModuleType, product: Product, tile: Tile) -> Kernel:
    steps, scratch = family.plan_steps(problem, product, tile, target_of(problem.device))
    name = f"tiles of {tile.height}x{tile.width}x{tile.depth}" + _NOTES[family]
    name += ", from a copy of a small operand" * (len(scratch) > (family in (runs, dots)))
    return kernel_of_steps(name, problem.device, product.out.place + 1, steps, scratch)


def plan(problem: ProductProblem) -> Kernel:
    if not tiles_agree("products", problem.device, problem.product.element):
        return _kernel(problem, general, problem.product, tuning.FIXED_PRODUCT_TILE)
    return _kernel(problem, *choose(problem, target_of(problem.device)))


def every_kernel(problem: ProductProblem) -> list[Kernel]:
    """With each tile, and the operands either way round. All must give the same bits."""
    return [
        _kernel(problem, family, product, tile)
        for family in (general, tma, runs, dots)
        for product in (problem.product, problem.product.transposed())
        for tile in family.tiles_for(problem, product, target_of(problem.device))
    ]
