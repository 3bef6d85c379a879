"""Plans the kernel that takes any product: batched, grouped, in any layout, on any GPU."""

from __future__ import annotations

import torch

from torch_reduce_ops._backends.gpu import WARP, DeviceInfo, has_exact_float64_tensor_cores
from torch_reduce_ops._backends.triton import tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant, double_bits
from torch_reduce_ops._backends.triton.steps import Scratch, Step
from torch_reduce_ops._backends.triton.tuning import Tile
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from ..problem import RUN, Matrices, Product, ProductProblem, Ragged
from . import copies, kernel
from .tiles import fitting, tile_count

ALONG_ROWS, ALONG_COLUMNS = int(kernel.ALONG_ROWS.value), int(kernel.ALONG_COLUMNS.value)
_VECTOR_BITS = int(kernel.VECTOR_BITS.value)
_OFFSETS, _OFFSETS_PLACE = Pointer(torch.int32, 4), 2


def _layout(matrices: Matrices, rows: int, columns: int, misalignment: int, vector: int) -> int:
    """As kernel.py spells it. A dim of one element goes with any stride."""
    sides = (ALONG_COLUMNS, columns, matrices.column_stride), (ALONG_ROWS, rows, matrices.row_stride)
    for (dim, size, stride), (_, other_size, other_stride) in (sides, sides[::-1]):
        if stride == 1 and size > 1:
            steps = size, other_stride * (other_size > 1), matrices.outer_stride, matrices.inner_stride
            return dim | (1 if misalignment or any(each % vector for each in steps) else vector)
    return 1


def _layouts(problem: ProductProblem, p: Product) -> list[int]:
    shapes = (p.left, p.rows, p.depth), (p.right, p.depth, p.columns), (p.out, p.rows, p.columns)
    vector = 1 if p.element == torch.float64 else VECTOR_BYTES // p.element.itemsize
    # A group may start anywhere, so no vector lies along the dim that is cut.
    cut = {Ragged.ROWS: (ALONG_ROWS, 0, ALONG_ROWS), Ragged.DEPTH: (ALONG_COLUMNS, ALONG_ROWS, 0)}
    misalignments = *problem.misalignments, 0  # The last is that of a copy.
    layouts = (_layout(*each, misalignments[each[0].place], vector) for each in shapes)
    dims = cut.get(problem.ragged, (0, 0, 0))
    return [dim | 1 if each & dim else each for each, dim in zip(layouts, dims, strict=True)]


def bias_layout(bias: Matrices) -> int:
    varies = ALONG_ROWS * (bias.row_stride != 0) | ALONG_COLUMNS * (bias.column_stride != 0)
    return 0 if bias.place < 0 else varies or ALONG_COLUMNS


def _with_copy(
    problem: ProductProblem, p: Product, gpu: DeviceInfo
) -> tuple[Product, list[Step], list[Scratch]]:
    """With no tensor cores, lanes read the right operand from shared memory along its rows.

    If those are not contiguous, all eight lanes of a read meet in one bank: 2 to 4 times the time.
    """
    conflicts = p.element == torch.float32 and p.right.column_stride != 1 and p.right.row_stride == 1
    if problem.ragged or not (conflicts and p.columns > 1 and copies.pays(p, p.depth * p.columns)):
        return p, [], []
    right, step, scratch = copies.copied(p, p.right, p.depth, p.columns, p.out.place + 1, gpu)
    return p._replace(right=right), [step], [scratch]


def tiles_for(problem: ProductProblem, p: Product, gpu: DeviceInfo) -> list[Tile]:
    """An operand that is read by element takes a register for each."""
    if p.element == torch.float64 and not has_exact_float64_tensor_cores(gpu.architecture):
        return [tuning.ONE_DEEP_TILE]
    left, right, _ = (each & _VECTOR_BITS == 1 for each in _layouts(problem, p))

    def loads(tile: Tile) -> int:
        return (tile.height * left + tile.width * right) * tile.depth // min(tile.warps, 4)

    tiles = fitting(tuning.PRODUCT_TILES[p.element.itemsize], p, gpu)
    return [tile for tile in tiles if loads(tile) <= tuning.MOST_LOADS_OF_A_WARP]


def _check_offsets(p: Product, ragged: Ragged, gpu: DeviceInfo) -> Step:
    variant = Variant(kernel.offsets_kernel, (_OFFSETS,), (("WIDTH", WARP),), 1, True)
    integers = p.inner, p.rows if ragged is Ragged.ROWS else p.depth
    return Step(Launch(variant, ceil_div(p.inner, WARP), integers, gpu.architecture), (_OFFSETS_PLACE,))


def plan_steps(
    problem: ProductProblem, p: Product, tile: Tile, gpu: DeviceInfo, by_run: bool = False
) -> tuple[list[Step], list[Scratch]]:
    """With `by_run`, the last scratch gets each run's unrounded totals, and the result is not written."""
    p, steps, scratch = _with_copy(problem, p, gpu)
    ragged, (left, right, out) = problem.ragged, _layouts(problem, p)
    pointers = [
        Pointer(p.element, (each & _VECTOR_BITS) * p.element.itemsize) for each in (left, right, 1, out)
    ]
    if by_run:
        totals = Matrices(p.out.place + 1 + len(scratch), 0, 0, p.columns, 1)
        p, out = p._replace(out=totals, bias=Matrices(-1), alpha=1.0, beta=1.0), 1
        pointers[-1] = Pointer(widened(p.element), VECTOR_BYTES)
        scratch.append(Scratch(widened(p.element), p.result_count * p.runs))
    constants = (
        ("HEIGHT", tile.height),
        ("WIDTH", tile.width),
        ("DEPTH", tile.depth),
        ("BAND", tuning.PRODUCT_BAND),
        ("LEFT", left),
        ("RIGHT", right),
        ("OUT", out),
        ("BIAS", bias_layout(p.bias)),
        ("MANY_RUNS", p.depth > RUN and not by_run),
        ("RAGGED", int(ragged)),
        ("SCALED", p.is_scaled),
        ("ONE_RUN", by_run),
    )
    variant = Variant(kernel.product_kernel, (*pointers, _OFFSETS), constants, tile.warps, stages=tile.stages)
    strides = *p.left[1:], *p.right[1:], *p.bias[1:], *p.out[1:]
    integers = p.inner, p.rows, p.columns, p.depth, *strides, double_bits(p.alpha), double_bits(p.beta)
    programs = tile_count(p, tile, ragged) * (p.runs if by_run else 1)
    places = p.left.place, p.right.place, p.bias.place, p.out.place, _OFFSETS_PLACE if ragged else -1
    step = Step(Launch(variant, programs, integers, gpu.architecture), places)
    return [_check_offsets(p, ragged, gpu), step] if ragged else [*steps, step], scratch
