"""The Triton kernel that takes whole rows, for every row operator. It follows csrc/common/rows/formulas.h."""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.elementary import divide, log
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import narrow, widen

from . import elements, norms, variances
from .passes import HAS_PARAMETER_GRADS, LAST_PASS, locate, row_max, row_sum, wide_type, write


@triton.jit
def row_kernel(
    input,
    grad,
    row_grad,
    weight,
    bias,
    target,
    out,
    subtrees,
    count,
    length,
    input_stride,
    grad_stride,
    constant_bits,
    ignore_index,
    group,
    groups,
    channels,
    FORMULA: tl.constexpr,
    BACKWARD: tl.constexpr,
    FLAGS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program takes HEIGHT rows, or groups of them. Lengths and strides are multiples of VECTOR."""
    # Rounding changes no value here. It tells the compiler how wide a load may be.
    length = tl.cast(length, tl.int64) // VECTOR * VECTOR
    wanted = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    input_stride, grad_stride = input_stride // VECTOR * VECTOR, grad_stride // VECTOR * VECTOR
    tensors = (
        input,
        grad,
        weight,
        bias,
        out,
        count,
        length,
        input_stride,
        grad_stride,
        groups,
        channels,
        tl.arange(0, WIDTH)[None, :],
    )
    rows, outs, present = locate(tensors, wanted, FLAGS)
    index = tl.minimum(wanted, count - 1)
    WIDE: tl.constexpr = wide_type(input.dtype.element_ty)
    zero = tl.zeros((HEIGHT, 1), WIDE)
    n, one = zero + length.to(WIDE), zero + 1.0
    constant = zero + tl.cast(constant_bits, tl.int64).to(tl.float64, bitcast=True).to(WIDE)
    begin_launch(0, PDL)

    if FORMULA == "RMS_NORM" or FORMULA == "LAYER_NORM" or FORMULA == "GROUP_NORM":
        CENTRES: tl.constexpr = FORMULA != "RMS_NORM"
        if HAS_PARAMETER_GRADS & FLAGS and FORMULA != "GROUP_NORM":
            norms.backward_in_groups(tensors, wanted, group, subtrees, n, constant, CENTRES, FLAGS)
        else:
            known = norms.statistics(rows, n, constant, CENTRES, FLAGS)
            if HAS_PARAMETER_GRADS & FLAGS:  # `norms.channel_kernel` takes them from here.
                for which in tl.static_range(3):
                    tl.store(subtrees + 3 * index + which, known[which], present)
            if BACKWARD:
                norms.write_gradient(rows, outs, present, n, known, CENTRES, FLAGS)
            else:
                write(rows, outs, present, elements.affine, known, FLAGS)
    elif FORMULA == "VAR" or FORMULA == "STD":
        per_row = (row_grad if BACKWARD else out) + index
        variances.variance(rows, outs, present, per_row, n, constant, FORMULA, BACKWARD, FLAGS)
    elif BACKWARD and FORMULA == "SOFTMAX":
        total = row_sum(rows, elements.grad_times_x, (zero,), FLAGS)
        write(rows, outs, present, elements.softmax_gradient, (total,), FLAGS)
    elif BACKWARD and FORMULA == "LOG_SOFTMAX":
        total = row_sum(rows, elements.the_grad, (zero,), FLAGS)
        write(rows, outs, present, elements.log_softmax_gradient, (total,), FLAGS)
    else:
        m = row_max(rows, elements.the_x, (zero,), FLAGS)
        WRITES: tl.constexpr = BACKWARD or FORMULA == "SOFTMAX" or FORMULA == "LOG_SOFTMAX"
        s = row_sum(rows, elements.the_exp, (m,), FLAGS if WRITES else LAST_PASS | FLAGS)
        share, is_infinite = divide(one, s), tl.abs(m) == float("inf")
        if FORMULA == "SOFTMAX":
            write(rows, outs, present, elements.scaled_exp, (m, share), FLAGS)
        elif FORMULA == "LOG_SOFTMAX":
            write(rows, outs, present, elements.log_softmax, (m, log(s)), FLAGS)
        elif FORMULA == "LOGSUMEXP" and BACKWARD:
            known = (m, tl.where(is_infinite, 1.0, share), tl.load(row_grad + index))
            write(rows, outs, present, elements.logsumexp_gradient, known, FLAGS)
        elif FORMULA == "LOGSUMEXP":
            tl.store(out + index, narrow(tl.where(is_infinite, m, m + log(s)), out.dtype.element_ty), present)
        else:
            tl.static_assert(FORMULA == "CROSS_ENTROPY")
            given = tl.load(target + index)
            ignored, in_range = given == ignore_index, (given >= 0) & (given < length)
            tl.device_assert(ignored | in_range, "redux::cross_entropy: a target is out of bounds")
            column = tl.where(in_range & (given != ignore_index), given, -1)
            if BACKWARD:
                known = (m, share, tl.load(row_grad + index), column)
                write(rows, outs, present, elements.cross_entropy_gradient, known, FLAGS)
            else:
                x = widen(tl.load(rows[0] + column, column >= 0, 0.0), WIDE)
                loss = tl.where(column < 0, 0.0, ((x - m) - log(s)) * -1.0)
                tl.store(out + index, narrow(loss, out.dtype.element_ty), present)
