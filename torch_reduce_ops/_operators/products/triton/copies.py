"""Copies a small operand to a temporary, in a layout that a matrix product's kernel reads much faster."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.gpu import has_pdl
from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.builder import TritonBuilder, pointer
from torch_reduce_ops._backends.triton.launch import Launch
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, round_up
from torch_reduce_ops._core.program import Step

from ..problem import Arithmetic, Matrices, Product, Strides
from . import tuning


@triton.jit
def copy_kernel(
    source,
    copy,
    rows,
    columns,
    source_row_stride,
    source_column_stride,
    pitch,  # The copy's row stride, which is a multiple of VECTOR.
    HEIGHT: tl.constexpr,  # A tile is HEIGHT rows by WIDTH columns.
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,  # The elements of one 16-byte store.
    TRANSPOSES: tl.constexpr,  # Whether the source's row stride is 1.
    PDL: tl.constexpr,  # Programmatic dependent launch: whether it may start before the previous kernel ends.
):
    """Each block copies one tile. It writes zeros between the end of a row and the start of the next."""
    tiles_across, tile = tl.cdiv(pitch, WIDTH), tl.program_id(0).to(tl.int64)
    row = tile // tiles_across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tile % tiles_across * WIDTH + tl.arange(0, WIDTH)[None, :]
    begin_launch(0, PDL)  # Wait for the previous kernel.
    offsets = (row if TRANSPOSES else row * source_row_stride) + column * source_column_stride
    values = tl.load(source + offsets, (row < rows) & (column < columns), 0)
    pitch = aligned(pitch, VECTOR)
    tl.store(copy + row * pitch + column, values, (row < rows) & (column < pitch))


def is_worth_copying(product: Product, elements: int) -> bool:
    """Returns whether copying this many elements is small enough, and the product long enough, to pay off."""
    most_elements = max(tuning.MOST_COPIED_BYTES // product.element.itemsize, product.rows * product.columns)
    is_deep = product.depth >= tuning.SHALLOWEST_COPIED_DEPTH
    multiplications = product.rows * product.columns * product.depth
    is_slow = product.arithmetic is Arithmetic.FLOAT32 and multiplications >= tuning.SLOW_FLOAT32_PRODUCT
    return product.matrix_count == 1 and (is_deep or is_slow) and elements <= most_elements


def add_copy(builder: TritonBuilder, product: Product, source: Matrices, rows: int, columns: int) -> Matrices:
    """Adds a step that copies one matrix, and returns the copy. Its rows are contiguous and aligned."""
    vector = VECTOR_BYTES // product.element.itemsize
    pitch = round_up(columns, vector)
    copy = builder.temporary((rows, pitch), product.element)
    builder.launch(
        copy_kernel,
        programs=ceil_div(rows, tuning.COPY_TILE_HEIGHT) * ceil_div(pitch, tuning.COPY_TILE_WIDTH),
        warps=4,
        source=pointer(source.tensor, product.element),
        copy=pointer(copy, product.element, VECTOR_BYTES),
        rows=rows,
        columns=columns,
        source_strides=source.strides,
        pitch=pitch,
        HEIGHT=tuning.COPY_TILE_HEIGHT,
        WIDTH=tuning.COPY_TILE_WIDTH,
        VECTOR=vector,
        TRANSPOSES=source.strides.row == 1,
        PDL=has_pdl(builder.gpu.architecture),
    )
    return Matrices(copy, Strides(row=pitch, column=1))


def is_copy(step: Step) -> bool:
    return isinstance(step.action, Launch) and step.action.variant.kernel is copy_kernel
