"""Under `invariant`, float32 products on a GPU use TF32 where torch's flags allow it, and nowhere else."""

import math

import oracle
import pytest
import torch
from support import Target, assert_all_same_bits, assert_same_bits, calls_in_python, randn, replanning
from torch.nn import functional as F

import torch_reduce_ops as redux

GPU = Target("triton", "cuda")


@pytest.fixture
def allowed():
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    with redux.invariant(strict=True):
        yield
    torch.set_float32_matmul_precision(precision)


@pytest.fixture
def tf32_target(target):
    if target.backend != "triton" or (target.on_gpu and not target.has_oracle("matmul", torch.float16)):
        pytest.skip("only Triton has TF32, and only Hopper has an oracle for it")
    return target


@pytest.mark.parametrize("sizes", [(5, 70, 9), (3, 520, 40), (200, 37, 136), (1, 300, 1)], ids=str)
def test_it_has_the_oracles_bits(tf32_target, sizes):
    rows, depth, columns = sizes
    x, weight = (
        randn(tf32_target, torch.float32, rows, depth),
        randn(tf32_target, torch.float32, columns, depth),
    )
    x[0, :2] = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11])  # These are ties.
    expected = oracle.products.tf32_matmul(x, weight.T)
    for left, right in ((x, weight.T), (x.T.contiguous().T, weight.T.contiguous())):
        assert_same_bits(torch.ops.redux._tf32_matmul(left, right), expected)
    dots = torch.ops.redux._tf32_bmm(x[:1].expand(columns, 1, depth), weight[:, :, None])
    assert_same_bits(dots.flatten(), expected[0])
    exact, bound = x.double() @ weight.double().T, x.double().abs() @ weight.double().abs().T
    assert ((expected - exact.cpu()).abs() <= 2**-10 * bound.cpu()).all()


def test_rounding_keeps_nan_and_overflows_to_infinity(tf32_target):
    words = torch.tensor(
        [0x7F800001, 0x7FFFFFFF, -1, 0x7F7FFFFF], dtype=torch.int32, device=tf32_target.device
    )
    left = F.pad(words.view(torch.float32)[:, None], (0, 1))
    result = torch.ops.redux._tf32_mv(left, left.new_ones(2))
    assert_same_bits(result, torch.tensor([math.nan] * 3 + [math.inf]))


def test_a_product_without_a_sum_stays_exact(tf32_target):
    """Rotary embeddings multiply their positions this way."""
    frequencies, positions = (
        randn(tf32_target, torch.float32, 1, 4, 1),
        torch.arange(4090.0, 4100)[None, None],
    )
    positions = positions.to(tf32_target.device)
    assert_same_bits(torch.ops.redux._tf32_matmul(frequencies, positions), frequencies * positions)


def test_nvidias_variable_turns_it_off(tf32_target, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    x = randn(tf32_target, torch.float32, 5, 24)
    with replanning():
        assert_same_bits(torch.ops.redux._tf32_linear(x, x), oracle.expected("linear", x, x))


def test_the_cpu_and_direct_calls_never_use_it(allowed, device):
    x = torch.randn(40, 64, device=device)
    expected = oracle.expected("linear", x, x)
    assert_same_bits(redux.linear(x, x), expected)
    assert torch.equal(F.linear(x, x).cpu(), expected) == (device == "cpu")


WAYS = {
    "linear": F.linear,
    "matmul": lambda x, w: x @ w.T,
    "mm": lambda x, w: x.mm(w.T),
    "mm with out": lambda x, w: torch.mm(x, w.T, out=x.new_empty(0)),
    "addmm": lambda x, w: torch.addmm(x.new_zeros(len(w)), x, w.T),
    "bmm": lambda x, w: torch.bmm(x[:, None], w.T.expand(len(x), -1, -1))[:, 0],
    "baddbmm": lambda x, w: torch.baddbmm(x.new_zeros(()), x[None], w.T[None])[0],
    "einsum": lambda x, w: torch.einsum("ik,jk->ij", x, w),
    "mv": lambda x, w: torch.stack([w.mv(row) for row in x]),
    "vmap": lambda x, w: torch.vmap(lambda row: w @ row)(x),
    "grouped": lambda x, w: torch._grouped_mm(x, w.T[None], x.new_tensor([len(x)], dtype=torch.int32)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_every_form_follows_the_flag(allowed, way):
    x, weight = randn(GPU, torch.float32, 24, 72), randn(GPU, torch.float32, 40, 72)
    for precision, operator in (("high", "_tf32_linear"), ("highest", "linear"), ("medium", "_tf32_linear")):
        torch.set_float32_matmul_precision(precision)
        for _ in range(2):
            assert_same_bits(WAYS[way](x, weight), getattr(torch.ops.redux, operator)(x, weight), precision)


@pytest.mark.gpu
def test_a_repeated_call_stays_out_of_python(allowed):
    x = randn(GPU, torch.float32, 1024, 1024)
    F.linear(x, x)
    before = calls_in_python()
    F.linear(x, x)
    assert calls_in_python() == before


@pytest.mark.gpu
def test_a_row_in_every_batch(allowed):
    x, weight = randn(GPU, torch.float32, 5000, 776), randn(GPU, torch.float32, 2048, 776)
    bias = weight[:, 0].clone()
    all_rows = F.linear(x, weight, bias)
    for rows in (1, 2, 7, 16, 33, 100, 257, 1111):
        assert_same_bits(F.linear(x[-rows:], weight, bias), all_rows[-rows:], rows)


@pytest.mark.gpu
def test_gradients_follow_the_flag_as_it_is_during_the_backward_pass(allowed):
    x, weight = (randn(GPU, torch.float32, 48, 64).requires_grad_() for _ in range(2))
    result, grad = F.linear(x, weight), randn(GPU, torch.float32, 48, 48)
    for precision, matmul in (("high", torch.ops.redux._tf32_matmul), ("highest", redux.matmul)):
        torch.set_float32_matmul_precision(precision)
        gradients = torch.autograd.grad(result, (x, weight), grad, retain_graph=True)
        assert_all_same_bits(gradients, (matmul(grad, weight), matmul(grad.T, x)), precision)


@pytest.mark.gpu
def test_compiled_code_follows_the_flag(allowed, fresh_compiler):
    x = randn(GPU, torch.float32, 48, 64).requires_grad_()
    compiled = torch.compile(lambda x: F.linear(x, x), fullgraph=True, backend="aot_eager")
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        found, expected = ((y, *torch.autograd.grad(y, x, y)) for y in (compiled(x), F.linear(x, x)))
        assert_all_same_bits(found, expected, precision)
