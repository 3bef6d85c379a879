"""Compiles the Triton kernels for sm_90 with no GPU. A script, since the tests' Triton is interpreted."""

import itertools
import re
import sys
import time
from unittest import mock

import torch
from layouts import LAYOUTS
from samples import OPS_AND_DTYPES
from support import H100, problem_of

from torch_reduce_ops._backends.triton import launch
from torch_reduce_ops._backends.triton.disk_cache import despite_the_cache
from torch_reduce_ops._operators.add import triton as additions
from torch_reduce_ops._operators.reduce import triton as reductions
from torch_reduce_ops._operators.rows import subtrees
from torch_reduce_ops._operators.rows import triton as row_operators
from torch_reduce_ops._operators.rows.problem import NORMS, SOFTMAXES, Formula


def reduction_launches(op, input, dim):
    return [step.action for step in reductions.plan(problem_of(op, input, dim=dim), H100).steps]


def add_launch(left, right):
    return additions.plan(problem_of("add", left, right), H100).steps[0].action


def cached_add_binary():
    variant = add_launch(torch.ones(9), torch.ones(9)).variant
    return despite_the_cache(lambda: launch.build(variant, 90), lambda kernel: kernel.asm["cubin"])


def assert_additions_keep_their_order(kernel):
    """Newer versions of LLVM can turn a chain of float additions into one in any order."""
    found = re.findall(
        r".*(?:llvm\.vector\.reduce\.f(?:add|mul)|\bf(?:add|sub|mul) (?:reassoc|fast)).*", kernel.asm["llir"]
    )
    assert not found, found


def built_ptx(each):
    kernel = launch.build(each.variant, 90)
    assert_additions_keep_their_order(kernel)
    # Far more lines mean a layout in which every thread holds a whole row.
    assert kernel.asm["ptx"].count("\n") < 40_000, each.variant
    return kernel.asm["ptx"]


def ptx_of(each):
    start = time.perf_counter()
    ptx = built_ptx(each)
    print(f"{time.perf_counter() - start:.1f} s", each.variant.kernel.__name__, file=sys.stderr)
    assert not re.search(r"\bfma\.|\.ftz|\.approx|div\.full", ptx), each.variant
    return ptx


def has_wide_loads(each):
    return bool(re.search(r"ld\.global\.(v4\.b32|v2\.b64)", ptx_of(each)))


def main():
    for number, layout in enumerate(LAYOUTS.values()):
        op, dtype = OPS_AND_DTYPES[number * 17 % len(OPS_AND_DTYPES)]
        for each in reduction_launches(
            op if layout.suits(op) else "sum", layout.make(op, dtype, "cpu"), layout.dim
        ):
            ptx_of(each)
    for op, shape, dim in [
        ("sum", (99, 104), 1),
        ("vector_norm", (9, 8200), 1),
        ("mean", (2, 2**17), 1),
        ("sum", (9, 8, 16), 1),
        ("argmax", (9000, 512), 0),
        ("sum", (9, 4, 64), (0, 2)),
    ]:
        read, *folds = reduction_launches(op, torch.empty(shape, dtype=torch.bfloat16), dim)
        assert has_wide_loads(read), (op, shape)
        for fold in folds:
            ptx_of(fold)
    for dtype in (torch.int8, torch.int16):
        (read,) = reduction_launches("amax", torch.empty(3, 64, dtype=dtype), 0)
        # A fill that Triton has sign-extended, instead of repeating it across the word.
        assert has_wide_loads(read) and not re.search(r"mov\.u32 %r\d+, 0xf{12}(8000|ff80)", ptx_of(read))
    square = torch.empty(256, 256, dtype=torch.float16)
    assert all(has_wide_loads(add_launch(square, right)) for right in (square, square.t(), square[0]))
    assert not has_wide_loads(add_launch(square[0, 1:], square[1, 1:]))
    compile_row_operators()
    compile_other_rows()


def row_launches(problem):
    """Returns the launches of the row kernels, without those of the sums that may follow them."""
    with (
        mock.patch.object(row_operators, "target_of", lambda _: H100),
        mock.patch.object(subtrees, "include_call"),
    ):
        return [step.action for step in row_operators.plan(problem).steps]


def compile_row_operators():
    for formula, backward in itertools.product(sorted(set(Formula) - {Formula.GROUP_NORM}), [False, True]):
        length = 20000 if (formula + backward) % 3 == 0 else 1024
        x, row = torch.empty(5, length, dtype=torch.bfloat16), torch.empty(5)
        weight = x[0] if formula in NORMS else None
        target = row.long() if formula is Formula.CROSS_ENTROPY else None
        if backward:
            grads = (x, None) if formula in SOFTMAXES + NORMS else (None, row)
            options = formula.name, (1,), x.dtype, 1.0, 0, x.dtype, formula in NORMS
            problem = problem_of("_row_backward", x, *grads, weight, target, *options)
        else:
            rest = [(length,), weight] if formula in NORMS else [1 if formula in SOFTMAXES else (1,)]
            problem = problem_of(formula.name.lower(), x, *(rest if target is None else [target, 0, "none"]))
        ptx = built_ptx(*row_launches(problem))
        assert "ld.global.v4.b32" in ptx and not re.search(r"\.ftz|\.approx|div\.full", ptx), formula
        assert ("__assertfail" in ptx) == (target is not None)
        # Only exp has fused multiply-adds.
        assert ("fma." in ptx) == (formula <= Formula.CROSS_ENTROPY and (formula, backward) != (0, True))


def compile_other_rows():
    """Group norm, float64, misaligned rows, variances of a few long rows, and the fold of a norm's sums."""
    x, weight, long = torch.empty(2, 4, 3, 64), torch.empty(12), torch.empty(2, 1 << 20)
    options = "GROUP_NORM", (2, 3), x.dtype, 1e-5, 0, x.dtype, True
    backward = problem_of("_row_backward", x, x, None, weight, None, *options)
    problems = [backward, problem_of("_group_norm", x, weight, weight, 1e-5)]
    problems += [problem_of("log_softmax", x.double(), 3), problem_of("std", x.double(), (3,))]
    problems += [
        problem_of("var", long[:, :2047].bfloat16(), (1,)),
        problem_of("layer_norm", long[:, :2047], (2047,)),
    ]
    problems.append(problem_of("std", long, (1,)))
    launches = [each for problem in problems for each in row_launches(problem)]
    tall = torch.empty(1, 1024).expand(1 << 16, -1)
    options = "RMS_NORM", (1,), x.dtype, 1e-5, 0, x.dtype, True
    _, fold = row_launches(problem_of("_row_backward", tall, tall, None, None, None, *options))
    launches.append(fold)
    for each in launches:
        assert not re.search(r"\.ftz|\.approx|div\.full", built_ptx(each)), each.variant


if __name__ == "__main__":
    main()
