"""Plans matrix products for the `triton` backend, by choosing a family of kernels and a tile.

A *tile* is the part of the result that one Triton program (a thread block) computes. A *run* is RUN_LENGTH
elements of the shared dim, which are accumulated independently of the other runs. The families are:

    general   any product: batched, grouped, in any layout, on any GPU
    tma       one product on sm_90, whose copy engine (TMA) fetches the operands
    runs      few results and a long shared dim, with a separate Triton program for each run
    dots      a batch of dot products, or one long dot product

Each family is a module with two functions. `tiles_for` lists the tiles that suit a product, and is empty if
the family cannot take it. `add_steps` adds the launches to a `Program`, which is a call's list of launches.
All families and tiles give the same bits, unless `tile_check.py` finds that a GPU's tensor cores do not.
"""

from __future__ import annotations

from types import ModuleType

from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._backends.triton.builder import TritonBuilder
from torch_reduce_ops._core.program import Program

from ...tile_check import TESTED_ARCHITECTURES, tiles_agree
from ..problem import Arithmetic, Product
from . import copies, dots, general, runs, tma, tuning
from .tiles import estimated_ns, fastest, oriented
from .tuning import Tile

# What `explain` says of each family.
_NOTES = {general: "", tma: ", by TMA", runs: ", a run to each", dots: ", with dot products on the diagonal"}


def choose(product: Product, gpu: DeviceInfo) -> tuple[ModuleType, Product, Tile]:
    """Returns the fastest family, the product or its transpose, and the tile."""
    if not product.ragged:  # Transposing a grouped product could change the dim that its offsets cut.
        product = oriented(product)
    if tiles := dots.tiles_for(product, gpu):
        return dots, product, tiles[0]
    tma_tiles = tma.tiles_for(product, gpu)
    tile = fastest(tma_tiles or general.tiles_for(product, gpu), product, gpu)
    if tiles := runs.tiles_for(product, gpu):
        batch = runs.as_batch(product)
        run_tile = fastest(tiles, batch, gpu)
        runs_ns = estimated_ns(run_tile, batch, gpu)
        if runs_ns * tuning.LEAST_SPEEDUP_FROM_RUNS < estimated_ns(tile, product, gpu):
            return runs, product, run_tile
    return tma if tma_tiles else general, product, tile


def program_of(family: ModuleType, product: Product, tile: Tile, gpu: DeviceInfo) -> Program:
    """Returns the launches of this family and tile, under the name that `explain` reports."""
    builder = TritonBuilder(product.device, gpu)
    family.add_steps(builder, product, tile)
    program = builder.build(f"tiles of {tile.height}x{tile.width}x{tile.depth}{_NOTES[family]}")
    if copies.is_copy(program.steps[0]):
        return program._replace(name=f"{program.name}, from a copy of a small operand")
    return program


def plan(product: Product) -> Program:
    if product.result_count == 0:  # Only a grouped product reaches a backend when it is empty.
        return Program("none (empty)", [])
    gpu = target_of(product.device)
    # TF32's tiles are not compared on the user's GPU, so it may choose among them only on the tested ones.
    is_untested = product.tf32 and gpu.architecture not in TESTED_ARCHITECTURES
    if is_untested or not tiles_agree("products", product.device, product.element):
        return standard_program(product)
    return program_of(*choose(product, gpu), gpu)


def standard_program(product: Product) -> Program:
    """Returns the launches whose bits another backend must match. They need few kernels for all sizes."""
    gpu = target_of(product.device)
    is_float64 = product.arithmetic is Arithmetic.FLOAT64
    return program_of(
        general, product, general.tiles_for(product, gpu)[0] if is_float64 else tuning.FIXED_TILE, gpu
    )


def every_program(product: Product) -> list[Program]:
    """Returns a Program for each family and tile, of the product and its transpose, for `tile_check.py`."""
    gpu = target_of(product.device)
    return [
        program_of(family, either_way, tile, gpu)
        for family in (general, tma, runs, dots)
        for either_way in (product, product.transposed())
        for tile in family.tiles_for(either_way, gpu)
    ]
