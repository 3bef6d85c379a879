"""Copies a small operand to scratch memory, in a layout that a kernel reads much faster."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.gpu import DeviceInfo, has_pdl
from torch_reduce_ops._backends.triton import tuning
from torch_reduce_ops._backends.triton.addresses import whole
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.steps import Scratch, Step
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, round_up

from ..problem import Matrices, Product


@triton.jit
def copy_kernel(
    source,
    copy,
    rows,
    columns,
    row_stride,
    column_stride,
    pitch,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    TRANSPOSES: tl.constexpr,
    PDL: tl.constexpr,
):
    across, tile = tl.cdiv(pitch, WIDTH), tl.program_id(0).to(tl.int64)
    i = tile // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    j = tile % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    begin_launch(0, PDL)
    places = (i if TRANSPOSES else i * row_stride) + j * column_stride
    values, pitch = tl.load(source + places, (i < rows) & (j < columns), 0), whole(pitch, VECTOR)
    tl.store(copy + i * pitch + j, values, (i < rows) & (j < pitch))


def pays(p: Product, elements: int) -> bool:
    """Whether so many may be copied for this product."""
    size, is_one = p.element.itemsize, p.outer * p.inner == 1
    most_bytes = max(tuning.MOST_COPIED_BYTES, p.rows * p.columns * size)
    return is_one and p.depth >= tuning.SHALLOWEST_COPIED and elements * size <= most_bytes


def copied(
    p: Product, matrix: Matrices, rows: int, columns: int, place: int, gpu: DeviceInfo
) -> tuple[Matrices, Step, Scratch]:
    """To rows that are contiguous, and padded with zeros to whole vectors."""
    vector, (height, width) = VECTOR_BYTES // p.element.itemsize, tuning.COPY_TILE
    pitch = round_up(columns, vector)
    constants = (
        ("HEIGHT", height),
        ("WIDTH", width),
        ("VECTOR", vector),
        ("TRANSPOSES", matrix.row_stride == 1),
        ("PDL", has_pdl(gpu.architecture)),
    )
    pointers = Pointer(p.element, p.element.itemsize), Pointer(p.element, VECTOR_BYTES)
    programs = ceil_div(rows, height) * ceil_div(pitch, width)
    integers = rows, columns, matrix.row_stride, matrix.column_stride, pitch
    launch = Launch(Variant(copy_kernel, pointers, constants, 4), programs, integers, gpu.architecture)
    return (
        Matrices(place, 0, 0, pitch, 1),
        Step(launch, (matrix.place, place)),
        Scratch(p.element, rows * pitch),
    )
