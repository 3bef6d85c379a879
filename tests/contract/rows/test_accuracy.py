"""Inputs on which a careless formula loses every digit, against float64."""

import pytest
import torch
import torch.nn.functional as F
from oracle import rows as oracle
from support import FLOATS, assert_same_bits, name_of, randn, watching

import torch_reduce_ops as redux


def with_gradient(function, x):
    """Returns the result, and the gradient of `x` for a fixed, uneven gradient of that."""
    x = x.detach().requires_grad_()
    result = function(x)
    grad = torch.arange(1, result.numel() + 1, device=x.device).view(result.shape).cos()
    return result.detach(), torch.autograd.grad(result, x, grad.to(x.dtype))[0]


def assert_near_float64(ours, exact, x, tolerance):
    for actual, expected in zip(with_gradient(ours, x), with_gradient(exact, x.double()), strict=True):
        assert (actual.double() - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("shape", [(3, 700), (2, 30_000), (1, 10**7)], ids=str)
@pytest.mark.parametrize("mean", [1e6, -3e4])
@pytest.mark.slow
def test_a_large_mean(target, shape, mean):
    target.require("std")
    if shape[1] > 700:
        target.skip_if_interpreted()
    x = randn(target, torch.float32, *shape) + mean
    assert_near_float64(lambda x: redux.std(x, 1), lambda x: x.std(1), x, 1e-5)
    assert_near_float64(
        lambda x: redux.layer_norm(x, shape[1:]), lambda x: F.layer_norm(x, shape[1:]), x, 1e-5
    )
    if shape[1] <= 30_000:
        assert_near_float64(lambda x: redux.var(x, 0), lambda x: x.var(0), x.T.contiguous(), 1e-5)


def test_outliers_at_the_ends_cost_no_digits(target):
    target.require("std")
    x = randn(target, torch.float32, 3, 700)
    x[0, 0], x[1, -1], x[2, [0, -1]] = 1e5, -1e5, 1e5
    actual, expected = redux.layer_norm(x, [700])[:, 1:-1], F.layer_norm(x.double(), [700])[:, 1:-1]
    assert ((actual - expected).abs() <= 1e-6 * expected.abs()).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_a_constant_row_gives_exact_zeros(target, dtype):
    target.require("std")
    values = [0.7, -12345.678, torch.finfo(dtype).max, torch.finfo(dtype).tiny / 4]
    for length in (7, 768):
        x = torch.tensor(values, dtype=dtype, device=target.device)[:, None].repeat(1, length)
        results = *with_gradient(lambda x: redux.std(x, 1), x), redux.var(x.T.contiguous(), 0)
        assert all(result.eq(0).all() for result in (*results, redux.layer_norm(x, [length])))


@pytest.mark.parametrize("length", [1, 42, 128])
def test_a_row_of_negative_zeros_is_moved_by_a_positive_one(target, length):
    target.require("var")
    x = torch.full((3, length), -0.0, device=target.device, requires_grad=True)
    assert torch.autograd.grad(redux.var(x, 1, correction=0).sum(), x)[0].signbit().all()


@pytest.mark.parametrize("size", [1e20, 1e37, 1e-25, 1e-36])
@pytest.mark.parametrize("shape", [(3, 100), (2, 300_000)], ids=str)
def test_squares_out_of_range(target, size, shape):
    target.require("std")
    if shape[1] > 100:
        target.skip_if_interpreted()
    x = randn(target, torch.float32, *shape)
    x[1:] *= size
    torch.testing.assert_close(redux.std(x, 1), x.double().std(1).float(), rtol=1e-5, atol=0)
    assert_near_float64(lambda x: redux.std(x, 1), lambda x: x.std(1), x, 1e-5)
    assert_same_bits(target.check("std", x, dim=1), redux.std(x.T.contiguous(), 0))


@pytest.mark.parametrize(("dtype", "logit"), [(torch.float32, -90), (torch.float64, -720)], ids=name_of)
def test_exp_gives_denormals(target, dtype, logit):
    target.require("softmax")
    x = torch.tensor([0, logit, 2 * logit], dtype=dtype, device=target.device)
    assert redux.softmax(x, 0).log().tolist() == pytest.approx([0, logit, -torch.inf])
    assert with_gradient(lambda x: redux.logsumexp(x, 0), x)[1][1] > 0


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize(("shape", "groups"), [((3, 6, 5), 2), ((2, 8, 64), 4), ((2, 4, 9000), 2)], ids=str)
def test_group_norm(target, dtype, shape, groups):
    target.require("_group_norm")
    if shape[2] > 5:
        target.skip_if_interpreted()
    inputs = [randn(target, dtype, *size).requires_grad_() for size in (shape, shape[1:2], shape[1:2])]
    grad = randn(target, dtype, *shape)
    with watching("_group_norm") as ran:
        result = torch.ops.redux._group_norm(inputs[0].unflatten(1, (groups, -1)), *inputs[1:], 1e-5)
    assert ran == [target.backend]
    expected, backward = oracle.group_norm(inputs[0], groups, *inputs[1:])
    actual = result.view(shape), *torch.autograd.grad(result.view(shape), inputs, grad)
    for ours, from_oracle in zip(actual, (expected, *backward(grad)), strict=True):
        assert_same_bits(ours, from_oracle)
    exact = F.group_norm(inputs[0].double(), groups, inputs[1].double(), inputs[2].double())
    torch.testing.assert_close(actual[0], exact.to(dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_the_gradient_of_a_mean_divides(device, dtype):
    for length in (3, 7, 1000):
        x, grad = torch.ones(300, length, dtype=dtype), torch.randn(300).to(dtype)
        expected = (grad.to(torch.promote_types(dtype, torch.float32)) / length).to(dtype)
        x = x.to(device).requires_grad_()
        for _ in range(2):  # The second call is repeated in C++.
            assert_same_bits(torch.autograd.grad(redux.mean(x, 1), x, grad.to(device))[0][:, 0], expected)
