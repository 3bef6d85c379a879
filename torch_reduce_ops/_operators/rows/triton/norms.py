"""The norms in Triton, and the sums down the rows for their parameters' gradients."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.pdl import begin_launch

from . import elements
from .passes import STREAMED, evaluate, locate, row_sum, write

LARGEST_GROUP = tl.constexpr(16)  # Each level of its tree takes registers.


@triton.jit
def scales(rows, n, eps, CENTRES: tl.constexpr, FLAGS: tl.constexpr):
    """The mean and `r`."""
    mean = tl.zeros(n.shape, tl.float32)
    if CENTRES:
        mean = tl.div_rn(row_sum(rows, elements.the_x, (mean,), FLAGS), n)
    variance = tl.div_rn(row_sum(rows, elements.square, (mean,), FLAGS), n)
    return mean, tl.div_rn(tl.full(n.shape, 1.0, tl.float32), tl.sqrt_rn(variance + eps))


@triton.jit
def write_gradient(rows, outs, present, n, mean, r, CENTRES: tl.constexpr, FLAGS: tl.constexpr):
    along, offset = (
        tl.div_rn(row_sum(rows, elements.along, (mean, r), FLAGS), n),
        tl.zeros(n.shape, tl.float32),
    )
    if CENTRES:
        offset = tl.div_rn(row_sum(rows, elements.scaled_grad, (offset,), FLAGS), n)
    write(rows, outs, present, elements.norm_gradient, (mean, r, offset, along), FLAGS)


@triton.jit
def _subtree(tensors, first, group, n, eps, SIZE: tl.constexpr, CENTRES: tl.constexpr, FLAGS: tl.constexpr):
    """Runs up to SIZE rows from each of `first`, and sums their terms for the weight and the bias."""
    if SIZE == 1:
        rows, outs, present = locate(tensors, first)
        mean, r = scales(rows, n, eps, CENTRES, FLAGS)
        of_weight = tl.where(
            present, evaluate(rows, 0, rows[5], elements.weight_term, (mean, r), FLAGS)[0], 0.0
        )
        of_bias = tl.where(present, evaluate(rows, 0, rows[5], elements.the_grad, (mean,), FLAGS)[0], 0.0)
        write_gradient(rows, outs, present, n, mean, r, CENTRES, FLAGS)
    else:
        of_weight = tl.zeros((first.shape[0], tensors[-1].shape[1]), tl.float32)
        of_bias, step = of_weight, tl.cast(0, tl.int64)
        while step < tl.minimum(group, SIZE):
            half = _subtree(tensors, first + step, group, n, eps, SIZE // 2, CENTRES, FLAGS)
            of_weight, of_bias, step = of_weight + half[0], of_bias + half[1], step + SIZE // 2
    return of_weight, of_bias


@triton.jit
def backward_in_groups(tensors, groups, group, subtrees, n, eps, CENTRES: tl.constexpr, FLAGS: tl.constexpr):
    """Each row of the tile stands for a group. A streamed row is a group by itself."""
    rows, outs, present = locate(tensors, groups * group)
    length, lanes = rows[4], rows[5]
    subtrees += groups * (2 * length if CENTRES else length)
    if STREAMED & FLAGS:
        mean, r = scales(rows, n, eps, CENTRES, FLAGS)
        write_gradient(rows, outs, present, n, mean, r, CENTRES, FLAGS)
        write(rows, subtrees, present, elements.weight_term, (mean, r), FLAGS)
        if CENTRES:
            write(rows, subtrees + length, present, elements.the_grad, (mean,), FLAGS)
    else:
        of_weight, of_bias = _subtree(tensors, groups * group, group, n, eps, LARGEST_GROUP, CENTRES, FLAGS)
        tl.store(subtrees + lanes, of_weight, present & (lanes < length))
        if CENTRES:
            tl.store(subtrees + length + lanes, of_bias, present & (lanes < length))


@triton.jit
def fold_kernel(values, totals, chunks, width, WIDTH: tl.constexpr, PDL: tl.constexpr):
    """Adds `chunks` rows from top to bottom."""
    column = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    total, chunk = tl.zeros((WIDTH,), tl.float32), tl.cast(0, tl.int64)
    begin_launch(0, PDL)
    while chunk < chunks:
        for i in tl.static_range(8):  # So that the loads overlap.
            present = column < tl.where(chunk + i < chunks, width, 0)
            total += tl.load(values + (chunk + i) * width + column, present, 0.0)
        chunk += 8
    tl.store(totals + column, total, column < width)
