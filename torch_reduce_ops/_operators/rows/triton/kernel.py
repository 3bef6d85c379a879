"""The Triton kernel that takes whole rows, for every row operator. ../formulas.py defines the results.

A row is a set of elements that are reduced together. FORMULA names the operator, which makes a few passes
over each row. A pass (passes.py) sums, maximizes or writes one function of elements.py, and takes that
function's per-row arguments as a tuple. FLAGS is a bit set, which passes.py defines.
"""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.addresses import aligned
from torch_reduce_ops._backends.triton.elementary import divide, log
from torch_reduce_ops._backends.triton.pdl import begin_launch
from torch_reduce_ops._backends.triton.reducers import narrow, widen

from . import elements, norms, variances
from .passes import HAS_PARAMETER_GRADS, LAST_PASS, Tensors, locate, max_rows, sum_rows, wide_type, write_rows


@triton.jit
def row_kernel(
    input,
    grad,
    row_grad,
    weight,
    bias,
    target,
    out,
    parameter_grads,
    count,
    length,
    input_stride,
    grad_stride,
    eps_or_divisor_bits,
    ignore_index,
    group_rows,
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
    """Each program takes HEIGHT rows, in tiles of WIDTH columns, through the passes of passes.py.

    The arguments are the BUFFERS and the Rows of ../problem.py. `eps_or_divisor_bits` holds the bits of a
    float64. The length and the strides must be multiples of VECTOR, the number of elements per load.

    Where a norm's parameters need gradients, a program takes HEIGHT groups of `group_rows` rows instead, and
    writes each group's sums to `parameter_grads`. A group norm writes each row's three statistics there.
    """
    length = aligned(length, VECTOR)
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    input_stride, grad_stride = aligned(input_stride, VECTOR), aligned(grad_stride, VECTOR)
    columns = tl.arange(0, WIDTH)[None, :]
    tensors = Tensors(
        input, grad, weight, bias, out, count, length, input_stride, grad_stride, groups, channels, columns
    )
    rows, out_rows, in_range = locate(tensors, row, FLAGS)
    index = tl.minimum(row, count - 1)
    # These numbers are repeated for each row, in the type of the arithmetic.
    WIDE: tl.constexpr = wide_type(input.dtype.element_ty)
    zero = tl.zeros((HEIGHT, 1), WIDE)
    n, one = zero + length.to(WIDE), zero + 1.0
    eps_or_divisor = zero + tl.cast(eps_or_divisor_bits, tl.int64).to(tl.float64, bitcast=True).to(WIDE)
    begin_launch(0, PDL)  # With programmatic dependent launch, this waits for the previous kernel.

    if FORMULA == "RMS_NORM" or FORMULA == "LAYER_NORM" or FORMULA == "GROUP_NORM":
        CENTRES: tl.constexpr = FORMULA != "RMS_NORM"
        if HAS_PARAMETER_GRADS & FLAGS and FORMULA != "GROUP_NORM":
            norms.backward_in_groups(
                tensors, row, group_rows, parameter_grads, n, eps_or_divisor, CENTRES, FLAGS
            )
        else:
            statistics = norms.row_statistics(rows, n, eps_or_divisor, CENTRES, FLAGS)
            if HAS_PARAMETER_GRADS & FLAGS:  # `norms.channel_kernel` reads the statistics later.
                for which in tl.static_range(3):
                    tl.store(parameter_grads + 3 * index + which, statistics[which], in_range)
            if BACKWARD:
                norms.write_input_grad(rows, out_rows, in_range, n, statistics, CENTRES, FLAGS)
            else:
                write_rows(rows, out_rows, in_range, elements.norm, statistics, FLAGS)
    elif FORMULA == "VAR" or FORMULA == "STD":
        per_row = (row_grad if BACKWARD else out) + index
        variances.variance(rows, out_rows, in_range, per_row, n, eps_or_divisor, FORMULA, BACKWARD, FLAGS)
    elif BACKWARD and FORMULA == "SOFTMAX":
        total = sum_rows(rows, elements.grad_times_x, (), FLAGS)
        write_rows(rows, out_rows, in_range, elements.softmax_gradient, (total,), FLAGS)
    elif BACKWARD and FORMULA == "LOG_SOFTMAX":
        total = sum_rows(rows, elements.grad, (), FLAGS)
        write_rows(rows, out_rows, in_range, elements.log_softmax_gradient, (total,), FLAGS)
    else:
        row_max = max_rows(rows, elements.x, (), FLAGS)
        WRITES_ROWS: tl.constexpr = BACKWARD or FORMULA == "SOFTMAX" or FORMULA == "LOG_SOFTMAX"
        exp_sum = sum_rows(
            rows, elements.shifted_exp, (row_max,), FLAGS if WRITES_ROWS else LAST_PASS | FLAGS
        )
        inverse_sum, is_infinite = divide(one, exp_sum), tl.abs(row_max) == float("inf")
        if FORMULA == "SOFTMAX":
            write_rows(rows, out_rows, in_range, elements.softmax, (row_max, inverse_sum), FLAGS)
        elif FORMULA == "LOG_SOFTMAX":
            write_rows(rows, out_rows, in_range, elements.log_softmax, (row_max, log(exp_sum)), FLAGS)
        elif FORMULA == "LOGSUMEXP" and BACKWARD:
            f_args = (row_max, tl.where(is_infinite, 1.0, inverse_sum), tl.load(row_grad + index))
            write_rows(rows, out_rows, in_range, elements.logsumexp_gradient, f_args, FLAGS)
        elif FORMULA == "LOGSUMEXP":
            results = out + index
            logsumexp = tl.where(is_infinite, row_max, row_max + log(exp_sum))
            tl.store(results, narrow(logsumexp, out.dtype.element_ty), in_range)
        else:
            tl.static_assert(FORMULA == "CROSS_ENTROPY")
            label = tl.load(target + index)
            is_ignored, is_a_class = label == ignore_index, (label >= 0) & (label < length)
            tl.device_assert(is_ignored | is_a_class, "redux::cross_entropy: a target is out of bounds")
            column = tl.where(is_a_class & (label != ignore_index), label, -1)
            if BACKWARD:
                f_args = (row_max, inverse_sum, tl.load(row_grad + index), column)
                write_rows(rows, out_rows, in_range, elements.cross_entropy_gradient, f_args, FLAGS)
            else:
                logit = widen(tl.load(rows.input + column, column >= 0, 0.0), WIDE)
                loss = tl.where(column < 0, 0.0, ((logit - row_max) - log(exp_sum)) * -1.0)
                tl.store(out + index, narrow(loss, out.dtype.element_ty), in_range)
