"""A reduction's first call with a shape stays in C++, on a general kernel, and its second is planned."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
from layouts import LAYOUTS
from samples import OPS_AND_DTYPES, sample
from support import assert_same_bits, calls_in_python, replanning

import torch_reduce_ops as redux

# The C++ runtime notes each shape that it has met, so no two tests may share one.
LENGTHS = itertools.count(9001)


@pytest.fixture(autouse=True)
def _no_plans():
    with replanning():
        yield


def unplanned(function, input, **options):
    """The call, after one with another shape."""
    for _ in range(2):
        function(input.new_ones([2] * input.dim()).requires_grad_(input.requires_grad), **options)
    before = calls_in_python()
    result = function(input, **options)
    assert calls_in_python() == before
    return result


def test_every_operator_and_dtype(device):
    for (op, dtype), dim in itertools.product(OPS_AND_DTYPES, (0, -1)):
        x = sample(op, dtype, (3, next(LENGTHS))).to(device)
        for keepdim in () if "copy" in redux.explain(op, x[:2], dim=dim).kernel else (False, True):
            found = unplanned(getattr(redux, op), x, dim=dim, keepdim=keepdim)
            assert_same_bits(found, oracle.expected(op, x, dim, keepdim), op)
            assert found.is_contiguous()


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout(device, name):
    """Those that the general kernel cannot take are planned."""
    x, dim = LAYOUTS[name].make("mean", torch.float16, device), LAYOUTS[name].dim
    for options in ({}, {"dtype": torch.float32}):
        redux.mean(x.new_ones([2] * x.dim()), dim, **options)
        assert_same_bits(redux.mean(x, dim, **options), oracle.expected("mean", x, dim, **options))


def test_the_second_call_is_planned_and_the_third_repeats_it(device):
    x = torch.randn(2, next(LENGTHS), device=device)
    first, before = unplanned(redux.sum, x, dim=1), calls_in_python()
    for _ in range(3):
        assert_same_bits(redux.sum(x, 1), first)
        assert calls_in_python() == before + 1


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "amax", "vector_norm"])
def test_derivatives(device, op):
    x = sample(op, torch.float32, (3, next(LENGTHS), 2)).to(device).requires_grad_()
    grad = torch.randn(3, 2, device=device)
    first = unplanned(getattr(redux, op), x, dim=1)
    planned = getattr(redux, op)(x, dim=1)
    assert_same_bits(torch.autograd.grad(first, x, grad)[0], torch.autograd.grad(planned, x, grad)[0])


def test_shapes_with_rules_of_their_own(device):
    large = torch.full((3, 2), 1e30, device=device)
    assert redux.vector_norm(large, dim=1).isinf().all()
    assert redux.vector_norm(large[:, :1], dim=1).equal(large[:, 0])  # One element is not squared.
    assert redux.vector_norm(large[:2], dim=1).isinf().all()
    redux.amax(large, 1)
    with pytest.raises(IndexError, match="non-zero size"):
        redux.amax(large[:, :0], 1)
    assert redux.mean(large, 1).isfinite().all() and math.isnan(redux.mean(large[:, :0], 1)[0])
    assert redux.mean(large[:0], 1).shape == (0,)


def test_a_shrunk_storage_is_refused(device):
    redux.sum(torch.ones(5, device=device))
    shrunk = torch.ones(next(LENGTHS), device=device)
    shrunk.untyped_storage().resize_(shrunk.nbytes - 4)
    with pytest.raises(RuntimeError, match="past its storage"):
        redux.sum(shrunk)


def test_ragged_data_on_many_threads(device):
    ones = torch.ones(3, 3000, device=device)
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda length: redux.sum(ones[:, :length], 1), [*range(3000)] * 2)
    assert torch.stack([*totals])[:, 2].tolist() == [*range(3000)] * 2
