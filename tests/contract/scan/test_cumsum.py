"""Each prefix against the plain sum."""

import math

import oracle
import pytest
import torch
from samples import DTYPES, op_info, sample
from support import Fenced, assert_same_bits, name_of

import torch_reduce_ops as redux


def test_the_oracles_prefixes_are_its_sums():
    input = sample("sum", torch.float32, (2, 3 * 8192 + 9))
    prefixes = oracle.expected("cumsum", input, 1)
    for length in [*range(1, 301), 8191, 8192, 8193, 12345, 16384, input.shape[1]]:
        assert_same_bits(prefixes[:, length - 1], oracle.expected("sum", input[:, :length], 1))


@pytest.mark.parametrize("dtype", DTYPES["sum"], ids=name_of)
def test_every_dtype(target, dtype):
    input = sample("sum", dtype, (37, 9)).to(target.device)
    target.check("cumsum", input, 0)
    target.check("cumsum", input, 1, dtype=torch.float32 if dtype.itemsize != 4 else torch.int16)


def test_every_length(kernel_target):
    input = sample("sum", torch.float32, (3, 32769)).to(kernel_target.device)
    prefixes = kernel_target.check("cumsum", input, 1)
    for length in [*range(1, 301), 8191, 8192, 8193, 32768]:
        assert_same_bits(redux.cumsum(input[:, :length], 1), prefixes[:, :length])


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2 * 8192 + 5,), 0), ((2, 8192 + 4100), 1), ((8192 + 600, 8), 0), ((2, 300, 40), 1)],
    ids=name_of,
)
def test_long_lines(target, shape, dim):
    target.check("cumsum", sample("sum", torch.float32, shape).to(target.device), dim)


def test_many_lines(kernel_target):
    for shape, dim in [
        ((70000, 3), 1),
        ((700, 5, 3), 1),
        ((3, 70000), 0),
        ((300, 8200), 1),
        ((70 * 8192,), 0),
    ]:
        kernel_target.check("cumsum", sample("sum", torch.bfloat16, shape).to(kernel_target.device), dim)


def test_special_values(target):
    values = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 1e-45, 3e38])
    target.check("cumsum", torch.cartesian_prod(values, values, values).to(target.device), 1)


def test_it_never_decreases_on_values_that_are_not_negative(kernel_target):
    input = sample("sum", torch.float32, (100_000,)).abs().to(kernel_target.device)
    assert kernel_target.run("cumsum", input, 0).diff().min() >= 0


def test_every_layout(target):
    input = sample("sum", torch.float16, (3, 5, 16)).to(target.device)
    for dim, layout in enumerate([(1, 1, None), (2, 0, None), (1, 0, (2, 0, 1))]):
        fenced = Fenced(input, target.device, *layout)
        target.check("cumsum", Fenced(input, target.device, *layout).out.copy_(input), dim, out=fenced.out)
        fenced.assert_intact()


def test_calls_with_copies_and_empty_calls(target):
    """`check` also makes sure that a repeat stays in C++."""
    input = sample("sum", torch.int32, (6, 4, 4)).to(target.device)[:, :3, :3]
    for rows in (input, input[:, :0], input[0, 0, 0]):
        target.check("cumsum", rows, 0, dtype=torch.int8)
        target.check("cumsum", rows, 0, out=rows.new_empty(rows.shape, dtype=torch.int64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=name_of)
def test_op_db_samples(device, dtype):
    for case in op_info("cumsum").sample_inputs(device, dtype):
        ours, theirs = (
            cumsum(case.input, *case.args, **case.kwargs) for cumsum in (redux.cumsum, torch.cumsum)
        )
        torch.testing.assert_close(ours, theirs)


def test_derivatives_and_vmap():
    input = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    for function in (lambda x: redux.cumsum(x, 0) ** 2, lambda x: redux.cumsum(x[0, 0], -1) ** 2):
        batched = {"check_batched_grad": True, "check_batched_forward_grad": True}
        assert torch.autograd.gradcheck(function, input, check_forward_ad=True, **batched)
        assert torch.autograd.gradgradcheck(function, input)
    assert_same_bits(torch.vmap(redux.cumsum, (1, None))(input, 0), redux.cumsum(input, 0).T)
