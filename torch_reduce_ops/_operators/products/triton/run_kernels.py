"""The Triton kernels for products whose runs of the shared dim are computed side by side."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import whole
from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.reducers import narrow, widen

from ..problem import RUN
from .kernel import scaled

_RUN = tl.constexpr(RUN)


@triton.jit
def dots_kernel(
    left,
    right,
    totals,
    chains,
    inner,
    runs,
    depth,
    left_outer,
    left_inner,
    right_outer,
    right_inner,
    left_stride,
    right_stride,
    CHAINS: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
):
    """A chain is one run of one dot product. A program takes CHAINS of them.

    It multiplies all their left parts with all their right parts, as one small matrix product, and keeps
    the diagonal. That has the arithmetic of every other product, and every element that it loads is used.
    """
    wanted = tl.program_id(0).to(tl.int64) * CHAINS + tl.arange(0, CHAINS)
    chain = tl.minimum(wanted, chains - 1)
    matrix, start = chain // runs, chain % runs * _RUN
    length = tl.minimum(depth - start, _RUN).to(tl.int32) // VECTOR * VECTOR
    steps = tl.maximum(tl.cdiv(tl.cast(tl.minimum(depth, _RUN), tl.int32), DEPTH), 1)
    # As in the general kernel, zeros pad a chain of multiply-adds in front, and the tensor cores behind.
    PADS_FRONT: tl.constexpr = left.dtype.element_ty.primitive_bitwidth > 16
    first = length - steps * DEPTH if PADS_FRONT else tl.zeros_like(length)
    a_stride, b_stride = (1 if CONTIGUOUS else left_stride), (1 if CONTIGUOUS else right_stride)
    across, down = (
        first[:, None] + tl.arange(0, DEPTH)[None, :],
        first[None, :] + tl.arange(0, DEPTH)[:, None],
    )
    a_start = whole(matrix // inner * left_outer + matrix % inner * left_inner + start * a_stride, VECTOR)
    b_start = whole(matrix // inner * right_outer + matrix % inner * right_inner + start * b_stride, VECTOR)
    a, b = left + a_start[:, None] + across * a_stride, right + b_start[None, :] + down * b_stride

    total = tl.zeros((CHAINS, CHAINS), totals.dtype.element_ty)
    for step in range(steps):
        if PADS_FRONT:
            a_inside, b_inside = across + step * DEPTH >= 0, down + step * DEPTH >= 0
        else:
            a_inside, b_inside = (
                across + step * DEPTH < length[:, None],
                down + step * DEPTH < length[None, :],
            )
        total = dot(tl.load(a, a_inside, 0.0), tl.load(b, b_inside, 0.0), total)
        a, b = a + DEPTH * a_stride, b + DEPTH * b_stride
    on_diagonal = (wanted[:, None] == wanted[None, :]) & (wanted[:, None] < chains)
    places = tl.broadcast_to(wanted[:, None], (CHAINS, CHAINS))
    tl.store(totals + places, total if PADS_FRONT else total + 0.0, on_diagonal)


@triton.jit
def fold_kernel(
    totals,
    bias,
    out,
    results,
    inner,
    rows,
    columns,
    runs,
    bias_outer,
    bias_inner,
    bias_row,
    bias_column,
    out_outer,
    out_inner,
    out_row,
    out_column,
    alpha_bits,
    beta_bits,
    WIDTH: tl.constexpr,
    LOADS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
):
    """Adds the totals of each result's runs from left to right, then the bias."""
    result = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    present, size = result < results, rows * columns
    matrix, row, column = result // size, result % size // columns, result % columns
    totals += matrix * runs * size + result % size
    total, run = tl.load(totals, present, 0.0), tl.cast(1, tl.int64)
    while run < runs:
        for i in tl.static_range(LOADS):
            term = tl.load(totals + (run + i) * size, present & (run + i < runs), 0.0)
            total = tl.where(run + i < runs, total + term, total)
        run += LOADS
    major, minor, total = matrix // inner, matrix % inner, scaled(total, alpha_bits)
    if HAS_BIAS:
        bias += major * bias_outer + minor * bias_inner + row * bias_row + column * bias_column
        total += scaled(widen(tl.load(bias, present, 0.0), total.dtype), beta_bits)
    out += major * out_outer + minor * out_inner + row * out_row + column * out_column
    tl.store(out, narrow(total, out.dtype.element_ty), present)
