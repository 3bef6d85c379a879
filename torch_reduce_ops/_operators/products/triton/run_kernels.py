"""The Triton kernels for matrix products whose runs are computed in parallel.

A *run* is RUN consecutive elements of the shared dim. Each is accumulated from zero, so runs are independent.
Their totals go to a temporary of shape (matrix, run, row, column). `dots_kernel` writes those totals for dot
products (dots.py), and the general kernel does for other products (runs.py). `fold_kernel` then adds each
result's totals from left to right.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.reducers import narrow, widen

from .kernel import RUN, scaled


@triton.jit
def dots_kernel(
    left,
    right,
    totals,
    chains,  # The number of dot products times `runs`.
    # The sizes and strides are those of a Product (problem.py).
    inner,
    runs,
    depth,
    left_outer_stride,
    left_inner_stride,
    right_outer_stride,
    right_inner_stride,
    left_column_stride,
    right_row_stride,
    HEIGHT: tl.constexpr,  # The chains per program.
    DEPTH: tl.constexpr,  # The elements of each chain that one step takes.
    VECTOR: tl.constexpr,  # The elements per load. It must divide `depth`, DEPTH and the batch strides.
    CONTIGUOUS: tl.constexpr,  # Whether both operands have stride 1 along the shared dim.
    TF32: tl.constexpr,  # 0, or how `dot` rounds the operands to TF32.
):
    """Writes the totals of HEIGHT chains in each program. A chain is one run of one dot product.

    The chains' left vectors are the rows of one matrix, and their right vectors are the columns of another.
    The diagonal of those two matrices' product holds the totals, and the rest of it is discarded. This gives
    dot products the same arithmetic as every other product, and uses every element that is loaded.
    """
    slot = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    chain = tl.minimum(slot, chains - 1)  # Spare slots repeat the last chain, and store nothing.
    matrix, start = chain // runs, chain % runs * RUN
    length = tl.minimum(depth - start, RUN).to(tl.int32) // VECTOR * VECTOR
    steps = tl.maximum(tl.cdiv(tl.cast(tl.minimum(depth, RUN), tl.int32), DEPTH), 1)
    # A chain is padded with zeros to whole steps. float32 and float64 are padded in front, since adding zeros
    # afterwards would turn a total of -0.0 into +0.0. 16-bit floats and TF32 are padded at the end, since
    # tensor cores add a group of products at a time, counted from the start.
    PADS_FRONT: tl.constexpr = left.dtype.element_ty.primitive_bitwidth > 16 and not TF32
    first = length - steps * DEPTH if PADS_FRONT else tl.zeros_like(length)
    left_stride = 1 if CONTIGUOUS else left_column_stride
    right_stride = 1 if CONTIGUOUS else right_row_stride
    left_k = first[:, None] + tl.arange(0, DEPTH)[None, :]
    right_k = first[None, :] + tl.arange(0, DEPTH)[:, None]
    left_start = matrix // inner * left_outer_stride + matrix % inner * left_inner_stride
    left_start = aligned(left_start + start * left_stride, VECTOR)
    right_start = matrix // inner * right_outer_stride + matrix % inner * right_inner_stride
    right_start = aligned(right_start + start * right_stride, VECTOR)
    left = left + left_start[:, None] + left_k * left_stride
    right = right + right_start[None, :] + right_k * right_stride

    total = tl.zeros((HEIGHT, HEIGHT), totals.dtype.element_ty)
    for step in range(steps):
        if PADS_FRONT:
            left_mask, right_mask = left_k + step * DEPTH >= 0, right_k + step * DEPTH >= 0
        else:
            left_mask = left_k + step * DEPTH < length[:, None]
            right_mask = right_k + step * DEPTH < length[None, :]
        total = dot(tl.load(left, left_mask, 0.0), tl.load(right, right_mask, 0.0), total, TF32)
        left, right = left + DEPTH * left_stride, right + DEPTH * right_stride
    on_diagonal = (slot[:, None] == slot[None, :]) & (slot[:, None] < chains)
    totals += tl.broadcast_to(slot[:, None], (HEIGHT, HEIGHT))
    # Adding 0.0 makes the sign of a zero total independent of how many zeros padded the end.
    tl.store(totals, total if PADS_FRONT else total + 0.0, on_diagonal)


@triton.jit
def fold_kernel(
    totals,
    bias,
    out,
    results,  # How many elements `out` has.
    # The sizes and strides are those of a Product (problem.py).
    inner,
    rows,
    columns,
    runs,
    bias_outer_stride,
    bias_inner_stride,
    bias_row_stride,
    bias_column_stride,
    out_outer_stride,
    out_inner_stride,
    out_row_stride,
    out_column_stride,
    alpha_bits,  # The bit patterns of the float64 values alpha and beta.
    beta_bits,
    WIDTH: tl.constexpr,  # The results per program.
    LOADS: tl.constexpr,  # How many totals a thread loads before it has to wait for one.
    HAS_BIAS: tl.constexpr,
):
    """Each thread adds the totals of one result's runs from left to right, scales them, and adds the bias."""
    result = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    present, matrix_size = result < results, rows * columns
    matrix, row, column = result // matrix_size, result % matrix_size // columns, result % columns
    totals += matrix * runs * matrix_size + result % matrix_size
    total, run = tl.load(totals, present, 0.0), tl.cast(1, tl.int64)
    while run < runs:
        for i in tl.static_range(LOADS):
            term = tl.load(totals + (run + i) * matrix_size, present & (run + i < runs), 0.0)
            total = tl.where(run + i < runs, total + term, total)
        run += LOADS
    outer_index, inner_index = matrix // inner, matrix % inner
    total = scaled(total, alpha_bits)
    if HAS_BIAS:
        bias_matrix = outer_index * bias_outer_stride + inner_index * bias_inner_stride
        bias += bias_matrix + row * bias_row_stride + column * bias_column_stride
        total += scaled(widen(tl.load(bias, present, 0.0), total.dtype), beta_bits)
    out_matrix = outer_index * out_outer_stride + inner_index * out_inner_stride
    out += out_matrix + row * out_row_stride + column * out_column_stride
    tl.store(out, narrow(total, out.dtype.element_ty), present)
