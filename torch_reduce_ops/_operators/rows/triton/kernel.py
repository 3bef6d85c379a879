"""The one Triton kernel of the row operators. It follows csrc/common/rows/formulas.h."""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.elementary import log
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import narrow, widen

from . import elements, norms
from .passes import HAS_PARAMETER_GRADS, LAST_PASS, locate, row_max, row_sum, write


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
        tl.arange(0, WIDTH)[None, :],
    )
    rows, outs, present = locate(tensors, wanted)
    index = tl.minimum(wanted, count - 1)
    zero = tl.zeros((HEIGHT, 1), tl.float32)
    n, one = zero + length.to(tl.float32), zero + 1.0
    constant = zero + tl.cast(constant_bits, tl.int32).to(tl.float32, bitcast=True)
    begin_launch(0, PDL)

    if FORMULA == "RMS_NORM" or FORMULA == "LAYER_NORM":
        CENTRES: tl.constexpr = FORMULA == "LAYER_NORM"
        if HAS_PARAMETER_GRADS & FLAGS:
            norms.backward_in_groups(tensors, wanted, group, subtrees, n, constant, CENTRES, FLAGS)
        else:
            mean, r = norms.scales(rows, n, constant, CENTRES, FLAGS)
            if BACKWARD:
                norms.write_gradient(rows, outs, present, n, mean, r, CENTRES, FLAGS)
            else:
                write(rows, outs, present, elements.affine, (mean, r), FLAGS)
    elif FORMULA == "VAR" or FORMULA == "STD":
        mean = tl.div_rn(row_sum(rows, elements.the_x, (zero,), FLAGS), n)
        if BACKWARD and FORMULA == "VAR":
            scale = tl.div_rn(2.0 * tl.load(row_grad + index), constant)
        else:
            var = tl.div_rn(row_sum(rows, elements.square, (mean,), FLAGS), constant)
            result = var if FORMULA == "VAR" else tl.sqrt_rn(var)
            if BACKWARD:
                scale = tl.where(var == 0, 0.0, tl.div_rn(tl.load(row_grad + index), constant * result))
        if BACKWARD:
            write(rows, outs, present, elements.centred_times, (mean, scale), FLAGS)
        else:
            tl.store(out + index, narrow(result, out.dtype.element_ty), present)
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
        share, is_infinite = tl.div_rn(one, s), tl.abs(m) == float("inf")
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
                x = widen(tl.load(rows[0] + column, column >= 0, 0.0), tl.float32)
                loss = tl.where(column < 0, 0.0, ((x - m) - log(s)) * -1.0)
                tl.store(out + index, narrow(loss, out.dtype.element_ty), present)
