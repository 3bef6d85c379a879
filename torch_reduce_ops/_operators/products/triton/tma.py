"""Plans the kernel whose operands TMA fetches. It takes one product, and is the faster where it can."""

from __future__ import annotations

from torch_reduce_ops._backends.gpu import DeviceInfo, uses_tma
from torch_reduce_ops._backends.triton import tuning
from torch_reduce_ops._backends.triton.launch import Launch, Layout, Pointer, Tiled, Variant, tma_layout
from torch_reduce_ops._backends.triton.steps import Scratch, Step
from torch_reduce_ops._backends.triton.tuning import Tile
from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..problem import RUN, Matrices, Product, ProductProblem
from . import copies
from .general import ALONG_COLUMNS, ALONG_ROWS, bias_layout
from .tiles import fitting, tile_count
from .tma_kernel import tma_kernel

_LONGEST_DIM = 1 << 30  # The kernel counts in 32 bits.


def _operands(p: Product) -> tuple[tuple[Matrices, int, int], ...]:
    return (p.left, p.rows, p.depth), (p.right, p.depth, p.columns)


def _in_place(
    problem: ProductProblem, matrix: Matrices, rows: int, columns: int
) -> tuple[int, Layout] | None:
    """The dim that is contiguous, and the layout that has it last."""
    shape, strides = [rows, columns], [matrix.row_stride, matrix.column_stride]
    for dim, step in ((ALONG_COLUMNS, 1), (ALONG_ROWS, -1))[:: 1 if columns > 1 else -1]:
        layout = tma_layout(shape[::step], strides[::step], problem.product.element)
        if layout and not problem.misalignments[matrix.place]:
            return dim, layout
    return None


def _written(problem: ProductProblem, p: Product) -> tuple[int, Layout] | None:
    """None if the result is stored by element. TMA stores only whole vectors."""
    found = _in_place(problem, p.out, p.rows, p.columns) if p.element in HALVES else None
    return found if found and found[1][0][1] * p.element.itemsize % VECTOR_BYTES == 0 else None


def tiles_for(problem: ProductProblem, p: Product, gpu: DeviceInfo) -> list[Tile]:
    """The tiles that suit the product. The list is empty if this kernel does not suit it."""
    is_one = p.outer * p.inner == 1 and not problem.ragged and not p.is_scaled
    if not (uses_tma(gpu.architecture) and is_one and 0 < p.depth < _LONGEST_DIM > max(p.rows, p.columns)):
        return []
    tiles = fitting(tuning.TMA_TILES.get(p.element.itemsize, ()), p, gpu)
    read = [_in_place(problem, *each) for each in _operands(p)]
    if p.element not in HALVES:
        along_depth = [each and each[0] for each in read] == [ALONG_COLUMNS, ALONG_ROWS]
        if p.columns >= tuning.FEWEST_FOR_A_WIDE_TILE:
            most = tuning.MOST_WAVES_OF_VECTORS * gpu.multiprocessors
            tiles = [each for each in tiles if tile_count(p, each) <= most]
        # Zeros after a chain of multiply-adds would lose a -0.
        return [each for each in tiles if along_depth and p.depth % each.depth == 0]
    elements = sum(
        rows * columns for (_, rows, columns), each in zip(_operands(p), read, strict=True) if not each
    )
    if elements and not copies.pays(p, elements):
        return []
    if _written(problem, p):
        return tiles
    is_small = p.rows * p.columns <= tuning.MOST_SINGLE_STORES
    return [each for each in tiles if is_small and each.width <= tuning.WIDEST_FOR_SINGLE_STORES]


def plan_steps(
    problem: ProductProblem, p: Product, tile: Tile, gpu: DeviceInfo
) -> tuple[list[Step], list[Scratch]]:
    steps: list[Step] = []
    scratch: list[Scratch] = []
    places, found = [p.left.place, p.right.place, p.out.place, p.bias.place], []
    for side, (matrix, rows, columns) in enumerate(_operands(p)):
        if (read := _in_place(problem, matrix, rows, columns)) is None:
            dim, places[side] = ALONG_COLUMNS, p.out.place + 1 + len(scratch)
            if columns == 1 or (rows > 1 and matrix.row_stride < matrix.column_stride):
                dim, matrix, rows, columns = ALONG_ROWS, matrix.transposed(), columns, rows
            copy, step, memory = copies.copied(p, matrix, rows, columns, places[side], gpu)
            read = dim, ([rows, columns], [copy.row_stride, 1])
            steps.append(step)
            scratch.append(memory)
        found.append(read)
    found += filter(None, [_written(problem, p)])

    blocks = (tile.height, tile.depth), (tile.depth, tile.width), (tile.height, tile.width)
    pointers: list[Pointer | Tiled] = [Pointer(p.element, p.element.itemsize)] * 4
    for side, (dim, _) in enumerate(found):
        height, width = blocks[side][:: 1 if dim == ALONG_COLUMNS else -1]
        in_halves = side == 2 and height * width * p.element.itemsize > tuning.LARGEST_STORE_BYTES
        pointers[side] = Tiled(p.element, (height, width // (1 + in_halves)))
    persistent = tile.persistent and p.depth <= RUN
    constants = (
        ("HEIGHT", tile.height),
        ("WIDTH", tile.width),
        ("DEPTH", tile.depth),
        ("BAND", tuning.PRODUCT_BAND),
        *zip(("LEFT", "RIGHT", "OUT"), [*(dim for dim, _ in found), 0], strict=False),
        ("BIAS", bias_layout(p.bias)),
        ("MANY_RUNS", p.depth > RUN),
        ("PERSISTENT", persistent),
        ("PDL", True),
    )
    variant = Variant(tma_kernel, tuple(pointers), constants, tile.warps, stages=tile.stages)
    programs = min(tile_count(p, tile), gpu.multiprocessors) if persistent else tile_count(p, tile)
    integers = p.rows, p.columns, p.depth, *p.bias[3:], *p.out[3:]
    launch = Launch(variant, programs, integers, gpu.architecture, [layout for _, layout in found])
    return [*steps, Step(launch, places)], scratch
