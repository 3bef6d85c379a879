"""What Inductor must make of our reductions. Each check takes a device."""

import math

import torch
from support import assert_same_bits
from torch._inductor.utils import run_and_get_code

import torch_reduce_ops as redux

OPAQUE = "= torch.ops.redux."
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def compiled_code(function, *inputs, **options):
    """Checks that the compiled function gives the eager bits, and returns Inductor's code for it."""
    results, code = run_and_get_code(torch.compile(function, fullgraph=True, **options), *inputs)
    for index, (result, expected) in enumerate(zip(results, function(*inputs), strict=True)):
        assert_same_bits(result, expected, index)
    return "".join(code)


def halves(device):
    """Returns the 16-bit dtypes to test. The interpreter does not round bfloat16 to nearest."""
    return (torch.float16, torch.bfloat16) if device == "cuda" else (torch.float16,)


def products_under_sums(device):
    """Returns functions, with inputs, whose products a compiler could fuse with the additions after them."""

    def with_a_residual(x, y):
        residual = x.float() * y.float() + x.float()
        return residual.to(x.dtype), redux.sum(residual, -1)

    inputs = torch.randn(2, 8, 512, device=device).half()
    return [(lambda x, y: [redux.vector_norm(x, 2, -1)], inputs), (with_a_residual, inputs)]


@check
def every_reduction_has_the_opaque_bits(device):
    def reductions(*inputs):
        return [
            result
            for x in inputs
            for result in (
                redux.sum(x * 3, -1),
                redux.mean(x * x, -1, True),
                redux.nansum(torch.where(x > 1, math.nan, x), -1, dtype=torch.float64),
                redux.prod(x.clamp(0.75, 1.25), -1),
                redux.vector_norm(x, 2, -1),
                redux.vector_norm(x, 1, -1),
            )
        ]

    cases = [(torch.float32, 3), (torch.float32, 8192), (torch.float64, 129)]
    cases += [(dtype, 2880) for dtype in halves(device)]
    inputs = [torch.randn(3, length, device=device).to(dtype) for dtype, length in cases]
    inputs[0][0], inputs[0][1], inputs[1][0] = -0.0, 1e-42, -0.0
    assert OPAQUE not in compiled_code(reductions, *inputs)


@check
def rows_are_in_row_major_order_in_any_layout(device):
    def sums(x, y):
        return (
            redux.sum(x, (0, 2)),
            redux.sum(x, 0, True),
            redux.mean(y),
            redux.sum(y.t() * 3),
            redux.sum(x, (1, 2, 3)),
        )

    x, y = torch.randn(5, 1, 6, 7, device=device).transpose(1, 3), torch.randn(9, 7, device=device)
    assert OPAQUE not in compiled_code(sums, x, y)


@check
def a_constant_is_rounded_to_its_dtype_first(device):
    def sums(x):
        tenths, halves = torch.full_like(x, 0.1), torch.full_like(x, 0.1, dtype=torch.float16)
        wider = redux.sum(tenths, dtype=torch.float64), redux.sum(halves, dtype=torch.float32)
        return redux.vector_norm(tenths), redux.sum(halves[:3]), *wider

    assert OPAQUE not in compiled_code(sums, torch.randn(37, device=device))


@check
def a_norm_is_one_kernel_with_the_same_bits_in_any_batch(device):
    def norm(x, weight):
        wide = x.float()
        return [(wide / (wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight]

    x, weight = (torch.randn(*shape, device=device).half() for shape in ((37, 2880), (2880,)))
    with redux.override_torch():
        function = torch.compile(norm, fullgraph=True)
        (whole,), (code,) = run_and_get_code(function, x, weight)
        for rows in (1, 2, 19):
            assert_same_bits(function(x[:rows], weight)[0], whole[:rows])
    assert OPAQUE not in code and "redux_tree" in code and code.count(".run(") == 1


@check
def torchs_own_reductions_may_share_the_kernel(device):
    def scaled(x):
        y = x - redux.mean(x, -1, True)
        return y.amax(-1), y.view(2, -1, 32).amax(-1), redux.sum(y, -1), y.amin(0)

    assert OPAQUE not in compiled_code(
        scaled, torch.randn(2, 4096 if device == "cuda" else 1280, device=device)
    )


@check
def a_backward_fuses_too(device):
    def gradient(add):
        bias = torch.zeros(100, 1, device=device, requires_grad=True)
        return torch.autograd.grad(add(x, bias), bias, x)[0]

    x = torch.randn(100, 300, device=device)
    bias_grad, code = run_and_get_code(gradient, torch.compile(redux.add))
    assert_same_bits(bias_grad, redux.sum(x, 1, True))
    assert "redux_tree" in code[-1]


@check
def all_else_stays_opaque(device):
    def sums(long, ragged):
        return (
            redux.sum(long, 1),
            redux.sum(long.t()[:, :1], 1),
            redux.sum(long.view(-1, 2)[:4000], 0),
            redux.sum(long[:, :9] > 0, 1),
            redux.sum(long[:, :9], 1, dtype=torch.float16),
            redux.sum(long[:0, :9], 1),
            redux.vector_norm(long[:, :9], math.inf, 1),
            redux.sum(ragged, 1),
        )

    inputs = torch.randn(2, 8193, device=device), torch.randn(2, 50, device=device)
    torch._dynamo.mark_dynamic(inputs[1], 1)
    code = compiled_code(sums, *inputs)
    assert code.count(OPAQUE) == 8 and "redux_tree" not in code


@check
def a_named_backend_runs_even_after_a_fused_compile(device):
    def operators_run(function):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            function(x)
        return {event.name for event in profile.events()}

    x = torch.randn(4, 77, device=device)
    for _ in ("compiled", "found on disk"):
        torch.compiler.reset()
        function = torch.compile(lambda x: redux.sum(x * 2, 1))
        for backend in ("auto", "reference", "auto"):
            with redux.use_backend(backend):
                assert_same_bits(function(x), redux.sum(x * 2, 1))
                assert ("redux::sum" in operators_run(function)) == (backend != "auto")
