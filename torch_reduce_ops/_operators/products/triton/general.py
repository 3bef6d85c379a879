"""Plans the kernel that takes any matrix product (kernel.py): batched, grouped, in any layout, on any GPU.

The kernel is specialized on a *layout code* for each tensor. Its low bits hold the elements per load. It also
has the flag ALONG_COLUMNS if the column stride is 1, or ALONG_ROWS if the row stride is. So an aligned
row-major float16 matrix has the code `ALONG_COLUMNS | 8`, and a matrix with arbitrary strides has the code 1.

A grouped ("ragged") product has offsets that *cut* one of its dims into groups. A *run* is RUN_LENGTH
elements of the shared dim, and the kernel accumulates each run from zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_reduce_ops._backends.gpu import WARP, DeviceInfo, has_exact_float64_tensor_cores
from torch_reduce_ops._backends.triton.builder import TensorArgument, TritonBuilder, pointer
from torch_reduce_ops._backends.triton.dot import tf32_rounding
from torch_reduce_ops._backends.triton.launch import double_bits
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from ..problem import Arithmetic, Matrices, Product, Ragged, Strides
from . import copies, kernel, tuning
from .tiles import fitting, tile_count
from .tuning import Tile

# The parts of a layout code, as plain integers.
ALONG_ROWS, ALONG_COLUMNS = int(kernel.ALONG_ROWS.value), int(kernel.ALONG_COLUMNS.value)
_VECTOR_BITS = int(kernel.VECTOR_BITS.value)


def _layout(product: Product, matrices: Matrices, rows: int, columns: int, cut_dim: int) -> int:
    """Returns the layout code of matrices of this size.

    `cut_dim` is ALONG_ROWS or ALONG_COLUMNS if offsets cut that dim into groups, and otherwise 0.
    """
    strides = matrices.strides
    if strides.column == 1 and columns > 1:
        dim, length, pitch = ALONG_COLUMNS, columns, strides.row if rows > 1 else 0
    elif strides.row == 1 and rows > 1:
        dim, length, pitch = ALONG_ROWS, rows, strides.column if columns > 1 else 0
    else:
        return 1
    vector = 1 if product.element == torch.float64 else VECTOR_BYTES // product.element.itemsize
    is_whole_vectors = all(step % vector == 0 for step in (length, pitch, strides.outer, strides.inner))
    # A group may start anywhere, so the dim that is cut cannot be loaded in aligned vectors.
    return dim | (vector if is_whole_vectors and not matrices.misalignment and dim != cut_dim else 1)


def _is_small_outer_product(product: Product) -> bool:
    """Returns whether it is a small product with a shared dim of 1. All such products share one kernel.

    A language model's rotary embedding makes such a product, in another shape for each length. Compiling a
    kernel for each layout would cost more than it saves.
    """
    return product.depth == 1 and product.result_count <= tuning.MOST_RESULTS_OF_A_SMALL_OUTER_PRODUCT


def _layouts(product: Product) -> tuple[int, int, int]:
    """Returns the layout codes of the left operand, the right operand and the result."""
    if _is_small_outer_product(product):
        return 1, 1, 1
    left_cut, right_cut, out_cut = {
        Ragged.NONE: (0, 0, 0),
        Ragged.ROWS: (ALONG_ROWS, 0, ALONG_ROWS),
        Ragged.DEPTH: (ALONG_COLUMNS, ALONG_ROWS, 0),
    }[product.ragged]
    return (
        _layout(product, product.left, product.rows, product.depth, left_cut),
        _layout(product, product.right, product.depth, product.columns, right_cut),
        _layout(product, product.out, product.rows, product.columns, out_cut),
    )


def _bias_dims(bias: Matrices) -> int:
    """Returns the flags of the dims along which the bias varies, or 0 if there is no bias.

    A bias that varies along neither dim gets ALONG_COLUMNS, since the kernel takes 0 to mean no bias.
    """
    if bias.tensor is None:
        return 0
    dims = (ALONG_ROWS if bias.strides.row else 0) | (ALONG_COLUMNS if bias.strides.column else 0)
    return dims or ALONG_COLUMNS


def common_arguments(product: Product, tile: Tile, gpu: DeviceInfo) -> dict[str, Any]:
    """Returns the arguments of `TritonBuilder.launch` that mean the same to every kernel of products."""
    return {
        "warps": tile.warps,
        "stages": tile.stages,
        "bias": pointer(product.bias.tensor, product.element),
        **{size: getattr(product, size) for size in ("inner", "rows", "columns", "depth", "runs")},
        **{f"{name}_strides": getattr(product, name).strides for name in ("left", "right", "bias", "out")},
        "alpha_bits": double_bits(product.alpha),
        "beta_bits": double_bits(product.beta),
        "HEIGHT": tile.height,
        "WIDTH": tile.width,
        "DEPTH": tile.depth,
        "BAND": tuning.BAND_TILES,
        "BIAS_DIMS": _bias_dims(product.bias),
        "TF32": tf32_rounding(gpu.architecture) if product.tf32 else 0,
    }


def _should_copy_right(product: Product) -> bool:
    """Returns whether to transpose the right operand of a float32 product first.

    float32 does not use the tensor cores, and its threads read that operand from shared memory along its
    rows. If the rows are not contiguous, all eight threads of a read hit the same bank, and the product takes
    2 to 4 times as long.
    """
    strides = product.right.strides
    has_conflicts = product.arithmetic is Arithmetic.FLOAT32 and strides.column != 1 and strides.row == 1
    is_cheap = not product.ragged and copies.is_worth_copying(product, product.depth * product.columns)
    return has_conflicts and product.columns > 1 and is_cheap


def _average_group(product: Product) -> int:
    return ceil_div(product.ragged_length, max(product.inner, 1))


def _grouped_tiles(product: Product) -> list[Tile]:
    """Returns the one tile for a large 16-bit grouped product, and no tiles for any other product.

    The host does not know the groups' sizes, so it cannot estimate each tile's time as it otherwise does.
    """
    if not product.ragged or product.arithmetic is not Arithmetic.HALF:
        return []
    average = _average_group(product)
    tile = next(tile for largest, tile in tuning.GROUPED_TILES[product.ragged] if average <= largest)
    return [tile] if product.rows >= tile.height and product.columns >= tile.width else []


def tiles_for(product: Product, gpu: DeviceInfo) -> list[Tile]:
    """Returns the tiles that fit the GPU for this product. There is always at least one."""
    if product.element == torch.float64 and not has_exact_float64_tensor_cores(gpu.architecture):
        return [tuning.ONE_DEEP_TILE]
    if _is_small_outer_product(product):
        return [tuning.OUTER_PRODUCT_TILE]
    left_layout, right_layout, _ = _layouts(product)

    def single_loads_of_a_warp(tile: Tile) -> int:
        """Counts the elements that a warp loads one by one in a step. Each takes a register of its own."""
        left_loads = tile.height * tile.depth if left_layout & _VECTOR_BITS == 1 else 0
        right_loads = tile.width * tile.depth if right_layout & _VECTOR_BITS == 1 else 0
        return (left_loads + right_loads) // min(tile.warps, 4)

    # If the offsets cut the shared dim, a tile walks only one group. That is seldom longer than a run, so the
    # tile needs no room for the totals of several runs.
    typical = product._replace(depth=_average_group(product)) if product.ragged is Ragged.DEPTH else product

    def suitable(tiles: Sequence[Tile]) -> list[Tile]:
        tiles = fitting(tiles, typical, gpu)
        return [tile for tile in tiles if single_loads_of_a_warp(tile) <= tuning.MOST_LOADS_OF_A_WARP]

    return suitable(_grouped_tiles(product)) or suitable(tuning.GENERAL_TILES[product.arithmetic])


def add_steps(
    builder: TritonBuilder, product: Product, tile: Tile, totals: TensorArgument | None = None
) -> None:
    """Adds the product's launches.

    If `totals` is given, each run's unrounded total is written there, and the result is left for a later
    launch to compute (runs.py).
    """
    offsets = pointer("offsets" if product.ragged else None, torch.int32)
    if product.ragged:
        sizes: Any = {"groups": product.inner, "length": product.ragged_length, "WIDTH": WARP}
        programs = ceil_div(product.inner, WARP)
        builder.launch(kernel.offsets_kernel, programs, warps=1, asserts=True, offsets=offsets, **sizes)
    if _should_copy_right(product):
        copy = copies.add_copy(builder, product, product.right, product.depth, product.columns)
        product = product._replace(right=copy)

    def aligned_pointer(matrices: Matrices, layout: int) -> TensorArgument:
        return pointer(matrices.tensor, product.element, (layout & _VECTOR_BITS) * product.element.itemsize)

    left_layout, right_layout, out_layout = _layouts(product)
    if totals:  # The later launch applies alpha and the bias, so this one must not.
        contiguous = Matrices(None, Strides(row=product.columns, column=1))
        product, out_layout = product._replace(out=contiguous, bias=Matrices(None), alpha=1.0, beta=1.0), 1
    builder.launch(
        kernel.product_kernel,
        programs=tile_count(product, tile) * (product.runs if totals else 1),
        **common_arguments(product, tile, builder.gpu),
        left=aligned_pointer(product.left, left_layout),
        right=aligned_pointer(product.right, right_layout),
        out=totals or aligned_pointer(product.out, out_layout),
        offsets=offsets,
        LEFT=left_layout,
        RIGHT=right_layout,
        OUT=out_layout,
        MANY_RUNS=product.runs > 1 and not totals,
        RAGGED=int(product.ragged),
        SCALED=product.is_scaled,
        WRITES_TOTALS=totals is not None,
    )
